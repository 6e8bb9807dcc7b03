"""One page as a document of docling-core, which has the writers for every format."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from docling_core.types import doc as docling

from foveal.conversion.elements import FURNITURE, MERGED, Cell, Element

_LANGUAGES = {each.value.lower(): each for each in docling.CodeLanguageLabel}


@dataclass(frozen=True)
class Figure:
    link: Path  # relative to the output
    size: tuple[int, int]  # in pixels
    dpi: int


class DoclingPage:
    """With `one_header_row`, a table's cells are not marked as headers, so Markdown joins no two rows."""

    def __init__(self, number: int, size: tuple[float, float], *, one_header_row: bool = False) -> None:
        self.document = docling.DoclingDocument(name="")
        self.document.add_page(page_no=number, size=docling.Size(width=size[0], height=size[1]))
        self._number, self._size, self._one_header_row = number, size, one_header_row
        self._list: docling.ListGroup | None = None

    def add(self, element: Element, figure: Figure | None = None) -> None:
        document, text, place = self.document, element.text, self._place(element)
        if element.starts_list or element.label != "list_item":
            self._list = None
        match element.label:
            case "list_item":
                self._add_list_item(element, place)
            case "section_header":
                document.add_heading(text, level=element.level, prov=place)
            case "code":
                document.add_code(text, _LANGUAGES.get(element.kind.lower()), prov=place)
            case "table":
                self._add_notes(document.add_table(self._table(element.rows), prov=place), element.notes)
            case "picture":
                self._add_picture(element, place, figure)
            case label:
                layer = docling.ContentLayer.FURNITURE if label in FURNITURE else docling.ContentLayer.BODY
                document.add_text(docling.DocItemLabel(label), text, prov=place, content_layer=layer)

    def _place(self, element: Element) -> docling.ProvenanceItem | None:
        if element.box is None and self._size == (0, 0):
            return None
        left, top, right, bottom = element.box.scaled(self._size) if element.box else (0, 0, *self._size)
        box = docling.BoundingBox(l=round(left, 2), t=round(top, 2), r=round(right, 2), b=round(bottom, 2))
        return docling.ProvenanceItem(page_no=self._number, bbox=box, charspan=(0, len(element.text)))

    def _add_list_item(self, element: Element, place: docling.ProvenanceItem | None) -> None:
        self._list = self._list or self.document.add_list_group(name="list")
        self.document.add_list_item(
            element.text,
            enumerated=element.kind == "ordered",
            marker=element.marker,
            orig=element.plain_text,
            prov=place,
            parent=self._list,
        )

    def _add_picture(
        self, element: Element, place: docling.ProvenanceItem | None, figure: Figure | None
    ) -> None:
        picture = self.document.add_picture(prov=place)
        if figure:
            size = docling.Size(width=figure.size[0], height=figure.size[1])
            picture.image = docling.ImageRef(mimetype="image/png", dpi=figure.dpi, size=size, uri=figure.link)
        if element.kind:
            predicted = [docling.PictureClassificationPrediction(class_name=element.kind)]
            classification = docling.PictureClassificationMetaField(predictions=predicted)
            picture.meta = docling.PictureMeta(classification=classification)
        self._add_notes(picture, element.notes)
        if element.rows:  # the data that the model read off a chart
            self.document.add_table(self._table(element.rows), prov=self._place(element))

    def _add_notes(self, item: docling.FloatingItem, notes: Sequence[Element]) -> None:
        for note in notes:
            label = docling.DocItemLabel(note.label)
            added = self.document.add_text(label, note.text, prov=self._place(note), parent=item)
            (item.captions if note.label == "caption" else item.footnotes).append(added.get_ref())

    def _table(self, rows: Sequence[Sequence[Cell]]) -> docling.TableData:
        cells, width = list(self._cells(rows)), max(map(len, rows), default=0)
        return docling.TableData(num_rows=len(rows), num_cols=width, table_cells=cells)

    def _cells(self, rows: Sequence[Sequence[Cell]]) -> Iterator[docling.TableCell]:
        for top, row in enumerate(rows):
            for left, cell in enumerate(row):
                if cell.kind in MERGED:
                    continue
                width = 1 + len(list(takewhile(lambda each: each.kind == "left", row[left + 1 :])))
                below = (each[left : left + width] for each in rows[top + 1 :])
                height = 1 + len(list(takewhile(_continues_cell_above, below)))
                yield docling.TableCell(
                    text=cell.text,
                    row_span=height,
                    col_span=width,
                    start_row_offset_idx=top,
                    end_row_offset_idx=top + height,
                    start_col_offset_idx=left,
                    end_col_offset_idx=left + width,
                    column_header=cell.kind == "column_header" and not self._one_header_row,
                    row_header=cell.kind == "row_header",
                    row_section=cell.kind == "row_section",
                )


def _continues_cell_above(cells: Sequence[Cell]) -> bool:
    """A merged cell never covers one that has text of its own, even in a malformed table."""
    return bool(cells) and cells[0].kind == "up" and all(each.kind in MERGED for each in cells)
