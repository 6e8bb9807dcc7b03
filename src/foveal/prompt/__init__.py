"""Messages to token ids, media spans and positions; token ids back to text."""
