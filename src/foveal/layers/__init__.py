"""The parts that models share. Precision and target are decided here, and never in a family."""
