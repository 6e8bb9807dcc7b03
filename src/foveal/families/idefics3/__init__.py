"""SmolVLM and Idefics3: a SigLIP tower over square tiles, and a Llama decoder."""

from foveal.families.family import Family, RetrieverForm
from foveal.families.idefics3.config import read
from foveal.families.idefics3.inputs import TiledInputs

_COLSMOL = RetrieverForm(
    projection="linear",
    page="<|im_start|>User:<image>Describe the image.<end_of_utterance>\nAssistant:",
    pad="<end_of_utterance>",
    query_end="\n",
)
FAMILY = Family(
    "idefics3", ("idefics3", "smolvlm"), read, TiledInputs, genai_text_type="llama", retriever=_COLSMOL
)
