"""The commands, with their own flags and help. Each imports what it needs only when it runs."""
