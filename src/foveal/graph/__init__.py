"""Builds ONNX graphs, quantises their weights, and fuses their nodes for the CPU kernels."""
