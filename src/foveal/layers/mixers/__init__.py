"""The sublayers that mix tokens with each other: attention, and Gated DeltaNet."""
