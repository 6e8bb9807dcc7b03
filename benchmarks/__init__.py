"""Measurements of speed, memory and accuracy. docs/performance.md gives their method."""
