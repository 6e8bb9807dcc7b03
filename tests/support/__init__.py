"""What the tests share: checkpoints, sample files, references and assertions."""
