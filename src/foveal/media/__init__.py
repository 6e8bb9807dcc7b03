"""Decodes images, videos and PDFs to upright RGB pixels, and stores media that a model has encoded."""
