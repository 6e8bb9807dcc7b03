"""The slow tests: real weights, an installed wheel, a Ray cluster and the manual."""
