"""What sequences keep between steps: their KV caches and their recurrent states."""
