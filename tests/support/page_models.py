"""A small random model that reads pages in DocTags. What it says is dictated, since it was never trained."""

import io

import pypdf
import transformers as hf

from foveal.frontend import generation
from tests.support.checkpoints import copy
from tests.support.pdf_files import with_text

_PAIRED = ("doctag", "text", "section_header_level_1", "page_footer", "picture", "otsl", "caption", "formula")
TAGS = [
    *(f"<{slash}{name}>" for name in _PAIRED for slash in ("", "/")),
    "<fcel>",
    "<ecel>",
    "<ched>",
    "<nl>",
]


def doctags_checkpoint(vlm, folder):
    tokenizer = hf.AutoTokenizer.from_pretrained(checkpoint := copy(vlm, folder))
    tokenizer.add_tokens(TAGS, special_tokens=True)
    tokenizer.backend_tokenizer.save(str(checkpoint / "tokenizer.json"))
    return checkpoint


def box(left=50, top=50, right=450, bottom=100):
    return f"<loc_{left}><loc_{top}><loc_{right}><loc_{bottom}>"


def tag(name, content="", *corners):
    return f"<{name}>{box(*corners)}{content}</{name}>"


def page(*elements):
    return "<doctag>" + "".join(f"{each}\n" for each in elements) + "</doctag>"


def dictate_pages(monkeypatch, answer, unsure_of=""):
    """Each answer is `answer(request)`. Returns a list that collects the requests that reach the decoder.

    The model is certain of each token, but for those with one of the characters in `unsure_of`.
    """
    requests = []

    def sampler(request, index, prompts):
        def tokens():
            requests.append(request)
            yield from prompts.tokenizer.encode(answer(request))
            yield prompts.tokenizer.token_id("<|im_end|>")

        left = tokens()

        def choose(logits):
            token = next(left)
            is_unsure = any(each in unsure_of for each in prompts.tokenizer.decode([token]))
            logits[token] = logits.max() + (0 if is_unsure else 30)
            return token

        return choose

    monkeypatch.setattr(generation, "_sampler", sampler)
    return requests


def width_of(request):
    """Of the image in pixels, by which a test tells its pages apart."""
    return request.prompt.spans[0].layout.size[0]


def text_pdf(*texts, password=None):
    """A page for each text. Page N is 1,000 + 25 N pixels wide, and an empty text gives a blank page."""
    writer = pypdf.PdfWriter()
    for number, text in enumerate(texts, 1):
        lines = b"".join(b"(%s) Tj 0 -30 Td " % line.encode() for line in text.splitlines())
        one = with_text(b"/F 24 Tf 20 300 Td " + lines, page=b"/MediaBox [0 0 %d 369]" % (360 + 9 * number))
        writer.append(io.BytesIO(one.replace(b"%%EOF", b"startxref\n0\n%%EOF")))
    if password:
        writer.encrypt(password)
    writer.write(file := io.BytesIO())
    return file.getvalue()


def number_of(request):
    """Of a page of `text_pdf`."""
    return round((width_of(request) - 1000) / 25)
