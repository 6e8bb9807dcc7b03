"""Compare a compiled model with a reference, stage by stage."""
