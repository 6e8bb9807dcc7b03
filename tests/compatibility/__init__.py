"""What earlier releases wrote and offered. See docs/compatibility.md."""
