"""The markups that models write pages in. A family names its model's markup in a `PageForm`."""

from foveal.conversion.markups.doctags import DocTags
from foveal.conversion.markups.markdown import Markdown
from foveal.conversion.markups.markdown_with_html import MarkdownWithHtml
from foveal.conversion.markups.markup import Markup

MARKUPS: dict[str, Markup] = {
    "doctags": DocTags(),
    "markdown": Markdown(),
    "markdown_with_html": MarkdownWithHtml(),
}
