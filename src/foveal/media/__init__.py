"""Files and bytes to upright RGB pictures and frames, and media that a model has encoded."""
