"""Escapes a page's text, so that Markdown shows it as text. Characters that can mean nothing else stay."""

import re

# As in Pandoc, so that "$5 and $6" is no formula.
_INLINE_FORMULA = re.compile(r"(?<!\\)(\$(?![\s$])[^$\n]*(?<![\s\\])\$)(?!\d)")
_INLINE = {
    re.compile(r"\\(?=[!-/:-@\[-`{-~])"): r"\\\\",
    re.compile(r"&(?=#?\w+;)"): "&amp;",
    re.compile(r"<(?=[A-Za-z/!?]|[^\s<>]*>)"): "&lt;",
    re.compile(r"\](?=[(:])"): "&#93;",
    re.compile(r"`|~(?=~)|(?<=~)~"): r"\\\g<0>",
}
_EMPHASIS = re.compile(r"\*+|_+")
_BLOCK_START = re.compile(
    # A heading, a quotation, a rule or a table, a sign that would become a bullet, and a list's number.
    r"^(?:(?=#{1,6}(?:\s|$)|>|(?:[-=*_|:] *)+$|[-+*] +[$€£]?\d)|\d{1,9}(?=[.)](?:\s|$)))",
    re.MULTILINE,
)
_HEADING_END = re.compile(r"(?:^|(?<=\s))(?=#+$)")
_MARKUP_IN_FORMULA = re.compile(r"<(?=\S)|\](?=[(:])")


def inline_text(text: str) -> str:
    """For a table's cell. Formulas between dollar signs are kept."""
    pieces = _INLINE_FORMULA.split(text)
    runs = [each[0] for each in _EMPHASIS.findall(text)]
    paired = {each for each in "*_" if runs.count(each) > 1}
    return "".join(
        formula(piece) if index % 2 else _escaped(piece, paired) for index, piece in enumerate(pieces)
    )


def block_text(text: str) -> str:
    """For a paragraph, whose lines could also start another kind of block. A typed bullet stays one."""
    return _BLOCK_START.sub(r"\g<0>\\", inline_text(re.sub(r"\s*\n\s*", "\n", text)))


def heading_text(text: str) -> str:
    return _HEADING_END.sub(r"\\", inline_text(text))


def formula(latex: str) -> str:
    """A space means nothing in LaTeX, and keeps a viewer without formulas from seeing a tag or a link."""
    return _MARKUP_IN_FORMULA.sub(r"\g<0> ", " ".join(latex.split()))


def _escaped(text: str, paired: set[str]) -> str:
    for pattern, replacement in _INLINE.items():
        text = pattern.sub(replacement, text)

    def emphasis(run: re.Match[str]) -> str:
        before, after, mark = text[run.start() - 1 : run.start()], text[run.end() : run.end() + 1], run[0][0]
        is_inert = (before.isspace() and after.isspace()) or (
            mark == "_" and before.isalnum() and after.isalnum()
        )
        return run[0] if is_inert or mark not in paired else f"\\{mark}" * len(run[0])

    return _EMPHASIS.sub(emphasis, text)
