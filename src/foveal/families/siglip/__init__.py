"""SigLIP, the vision encoder that SmolVLM and Gemma 3 share."""
