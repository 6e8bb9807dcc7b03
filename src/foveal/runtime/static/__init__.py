"""Runs a static folder: picks each bucket, pads to it, and does the work that depends on data."""
