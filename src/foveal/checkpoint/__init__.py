"""Find a checkpoint, and read its settings and tensors lazily."""
