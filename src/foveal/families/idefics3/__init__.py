"""SmolVLM and Idefics3: a SigLIP tower over square tiles, and a Llama decoder."""

from foveal.families.family import Family, PageForm, RetrieverForm
from foveal.families.idefics3.config import read
from foveal.families.idefics3.inputs import TiledInputs
from foveal.prompt.tokenizer import Tokenizer

# The prompts of colpali-engine 0.3.5 to 0.3.8, the releases at the time when ColSmol was published.
_COLSMOL = RetrieverForm(
    projection="linear",
    page="<|im_start|>User: Describe the image.<image><end_of_utterance>",
    pad="<end_of_utterance>",
    query_end="\n",
)


def _page_form(tokenizer: Tokenizer) -> PageForm | None:
    """Only their vocabulary tells granite-docling and SmolDocling from the family's chat models."""
    return PageForm("Convert this page to docling.", "doctags") if tokenizer.has_token("<doctag>") else None


FAMILY = Family(
    "idefics3",
    ("idefics3", "smolvlm"),
    read,
    TiledInputs,
    genai_text_type="llama",
    retriever=_COLSMOL,
    page_form=_page_form,
)
