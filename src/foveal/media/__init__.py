"""Files and bytes to upright RGB pictures."""
