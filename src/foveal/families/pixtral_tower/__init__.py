"""Pixtral's vision encoder and its projector, which Mistral3 and LightOnOCR share."""
