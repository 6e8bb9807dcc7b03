"""Checked graph building, and quantisation."""
