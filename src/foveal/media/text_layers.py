"""The text that a PDF stores for a page, which a scan lacks."""

import re
import unicodedata
from dataclasses import dataclass

# PDFium puts one of these in place of a hyphen at the end of a line, and joins the two lines.
_BROKEN_WORD = re.compile("(?<!\\w)(\\w*)[\x02\xad\ufffe](\\w*)")
_LIGATURE = re.compile("[\ufb00-\ufb06]")
_UNKNOWN_CATEGORIES = ("Cc", "Cn", "Co")  # control, unassigned and private characters
_MOST_UNKNOWN = 0.1  # of the characters. A font with no table of its characters gives mostly these.
_STAMP_CHARACTERS = 150


@dataclass(frozen=True)
class TextLayer:
    text: str = ""
    has_graphics: bool = False  # enough to hold a page's text: a scan, or letters drawn as outlines
    # Words that `text` joins across a line's end, in case their hyphen belongs to them, as in well-known.
    hyphenated: tuple[str, ...] = ()

    @classmethod
    def of(cls, stored: str, has_graphics: bool) -> "TextLayer":
        """The text as a reader would type it. It is empty if the page's fonts do not say what it is."""
        stored = _LIGATURE.sub(lambda found: unicodedata.normalize("NFKC", found[0]), stored)
        text = _BROKEN_WORD.sub(_rejoined, stored.replace("\r\n", "\n"))
        letters = "".join(text.split())
        unknown = sum(
            unicodedata.category(each) in _UNKNOWN_CATEGORIES or each == "\ufffd" for each in letters
        )
        if unknown > _MOST_UNKNOWN * len(letters) or not any(map(str.isalnum, letters)):
            return cls("", has_graphics)
        broken = (each for each in _BROKEN_WORD.finditer(stored) if "-" not in _rejoined(each))
        return cls(text.strip(), has_graphics, tuple(f"{each[1]}-{each[2]}" for each in broken))

    @property
    def covers_page(self) -> bool:
        """False for a page with no text, and for a scan whose only text is a stamp or a page number."""
        return len(self.text) > (_STAMP_CHARACTERS if self.has_graphics else 0)


def _rejoined(word: re.Match[str]) -> str:
    """Typesetters break a word only between letters, and never before a capital."""
    is_one_word = word[1][-1:].isalpha() and word[2][:1].islower()
    return f"{word[1]}{'' if is_one_word else '-'}{word[2]}"
