"""Gemma 3: SigLIP over one square view of a picture, before Gemma's decoder."""

from foveal.families.family import Family
from foveal.families.gemma3.config import read
from foveal.families.gemma3.inputs import MarkedInputs

FAMILY = Family("gemma3", ("gemma3",), read, MarkedInputs)
