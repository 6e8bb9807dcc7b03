"""Runs one graph of the decoder on a step's tokens. The runner for fixed shapes is in `static`."""
