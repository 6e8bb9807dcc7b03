"""The text that a PDF stores for a page, which a scan lacks."""

import re
import unicodedata
from dataclasses import dataclass

_LINE_END_HYPHEN = re.compile("[\x02\xad\ufffe]")  # PDFium marks one so, and joins the two lines
_LIGATURE = re.compile("[\ufb00-\ufb06]")
_UNKNOWN_CATEGORIES = ("Cc", "Cn", "Co")  # control, unassigned and private characters
_MOST_UNKNOWN = 0.1  # of the characters. A font with no table of its characters gives mostly these.
_SCAN_SHARE, _STAMP_CHARACTERS = 0.5, 150


@dataclass(frozen=True)
class TextLayer:
    text: str = ""
    image_share: float = 0.0  # of the page's area, which its largest image takes

    @classmethod
    def of(cls, stored: str, image_share: float) -> "TextLayer":
        """The text as a reader would type it. It is empty if the page's fonts do not say what it is."""
        text = _LINE_END_HYPHEN.sub("", stored.replace("\r\n", "\n"))
        text = _LIGATURE.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)
        letters = "".join(text.split())
        unknown = sum(
            unicodedata.category(each) in _UNKNOWN_CATEGORIES or each == "\ufffd" for each in letters
        )
        is_legible = unknown <= _MOST_UNKNOWN * len(letters) and any(map(str.isalnum, letters))
        return cls(text.strip() if is_legible else "", image_share)

    @property
    def covers_page(self) -> bool:
        """False for a page with no text, and for a scan whose only text is a stamp or a page number."""
        return len(self.text) > (_STAMP_CHARACTERS if self.image_share > _SCAN_SHARE else 0)
