"""`--calibrate`: rounds a decoder's weights to suit its activations on samples that it writes itself."""
