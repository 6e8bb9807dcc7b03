"""What onnxruntime-genai needs, added to a folder for the CPU."""
