"""GLM-OCR: Qwen's tower with norms on its heads, before a decoder with norms on its sublayers' outputs."""

from foveal.families.family import Family, PageForm
from foveal.families.glm_ocr.config import read
from foveal.families.glm_ocr.inputs import StillInputs

# Its other two prompts are for a picture of one table, or of one formula.
_PAGE_FORM = PageForm("Text Recognition:", "markdown_with_html")

FAMILY = Family(
    "glm_ocr",
    ("glm_ocr",),
    read,
    StillInputs,
    genai_text_type="llama",
    page_form=lambda tokenizer: _PAGE_FORM,
)
