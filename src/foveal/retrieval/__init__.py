"""The page index, and MaxSim search over it."""
