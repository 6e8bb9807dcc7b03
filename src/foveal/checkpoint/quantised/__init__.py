"""Checkpoints that are already quantised: their settings, and their tensors as floats or as 4-bit codes."""
