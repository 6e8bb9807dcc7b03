"""SmolVLM and Idefics3: a SigLIP tower over square tiles, and a Llama decoder."""

from foveal.families.family import Family, RetrieverForm
from foveal.families.idefics3.config import read
from foveal.families.idefics3.inputs import TiledInputs

# The prompts of colpali-engine 0.3.5 to 0.3.8, the releases at the time when ColSmol was published.
_COLSMOL = RetrieverForm(
    projection="linear",
    page="<|im_start|>User: Describe the image.<image><end_of_utterance>",
    pad="<end_of_utterance>",
    query_end="\n",
)
FAMILY = Family(
    "idefics3", ("idefics3", "smolvlm"), read, TiledInputs, genai_text_type="llama", retriever=_COLSMOL
)
