"""Batches that are read from a JSON Lines file, and that resume where they stopped."""
