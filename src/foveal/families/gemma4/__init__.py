"""Gemma 4: pictures and frames keep their shape and fill a budget of tokens, before Gemma's decoder.

The 12B model, `gemma4_unified`, embeds the pixels of each visual token with no transformer.
"""

from foveal.families.family import Family
from foveal.families.gemma4.config import read
from foveal.families.gemma4.inputs import BudgetInputs

FAMILY = Family("gemma4", ("gemma4", "gemma4_unified"), read, BudgetInputs)
