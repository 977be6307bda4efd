"""Turns rows of cells into named columns: comments, titles, totals and the index go here."""

import re
import unicodedata

import numpy as np

from widelimit._support.errors import InputError
from widelimit._support.phrases import counted
from widelimit._tables.headers import Outline, filled_length, find_header
from widelimit._tables.numerals import is_number, is_word, typed_columns
from widelimit._tables.records import Column, Options, Row, Sheet, quoted

_SPREADSHEET_ERROR = re.compile(r"#([A-Z/0]+[!?]|N/A|#+)")
_HASH_LABEL = re.compile(r"#(\d+|[0-9a-fA-F]{3}|[0-9a-fA-F]{6})")
_SUMMARY = re.compile(r"((grand )?totals?|sum|summe|gesamt|average):?", re.IGNORECASE)
_UNNAMED_INDEX = re.compile(r"|Unnamed: 0(\.\d+)?")


def lay_out(rows: list[Row], delimiter: str | None, options: Options, notices: list[str]) -> Sheet:
    # In a single column, "" is a missing value. In a wider table it is an empty row.
    single = delimiter is None and all(len(row.cells) == 1 for row in rows)
    rows, comments = _apart_from_comments(
        [row for row in rows if single or filled_length(row.cells)]
    )
    if not rows:
        raise InputError("it has no rows of data.")
    outline = Outline(rows)
    if not outline.numeric:
        raise InputError(
            f"it has only {'a header' if len(rows) == 1 else 'text'}, and no rows of numbers: line "
            f"{rows[-1].line} starts with {quoted(rows[-1].cells[0])}. If there are numbers, name "
            "what parts them with --delimiter."
        )
    above = [row for row in comments if row.line < rows[0].line]
    commented = _commented_header(above[-1], outline) if above else None
    header = None if options.header and commented else options.header
    found, start = find_header(rows, outline, header, delimiter == " ", notices)
    names = None if found is None else rows[found].cells
    if names is None and options.header is not False:
        names = commented
    if skipped := [row for index, row in enumerate(rows[:start]) if index != found]:
        notices.append(
            f"Skipped {counted(len(skipped), 'line')} of titles or units above the data, from "
            f"line {skipped[0].line}: {quoted(' '.join(skipped[0].cells).strip())}."
        )
    body = _without_totals(rows[start:], notices)
    if not body:
        raise InputError("it has a header, but no rows of data.")
    if inside := [row.line for row in comments if row.line > rows[found or 0].line]:
        notices.append(f"Skipped {counted(len(inside), 'comment')} (#), from line {inside[0]}.")
    return _sheet(names, body, outline, delimiter, options, notices)


def _apart_from_comments(rows: list[Row]) -> tuple[list[Row], list[Row]]:
    """A leading # may also belong to a cell: #DIV/0!, or a label such as #12 or #ff0000."""
    marked = {row.line for row in rows if row.cells[0].lstrip().startswith("#")}
    plain = [row for row in rows if row.line not in marked]
    labelled = not any(is_number(row.cells[0]) for row in plain[-20:])
    width = len((plain or rows)[-1].cells) if rows else 0

    def is_comment(row: Row) -> bool:
        first, *rest = row.cells
        is_error = _SPREADSHEET_ERROR.fullmatch(first.strip()) and (rest or first[-1] != "#")
        is_label = labelled and _HASH_LABEL.fullmatch(first) and any(map(is_number, rest))
        return len(row.cells) != width or not (is_error or is_label)

    comments = {row.line: row for row in rows if row.line in marked and is_comment(row)}
    return [row for row in rows if row.line not in comments], list(comments.values())


def _commented_header(comment: Row, outline: Outline) -> list[str] | None:
    """The names in a comment just above the data, where numpy.savetxt puts them."""
    cells = [comment.cells[0].lstrip().lstrip("#"), *comment.cells[1:]]
    text = " ".join(cells)
    for names in (re.split("[,;]", text), cells, cells[not cells[0] :], text.split()):
        if filled_length(names) == outline.filled and not all(map(is_number, names)):
            return names
    return None


def _without_totals(body: list[Row], notices: list[str]) -> list[Row]:
    if len(body) > 2:
        label = next((cell.strip() for cell in body[-1].cells if cell.strip()), "")
        if _SUMMARY.fullmatch(label) and not any(label in row.cells for row in body[:-1]):
            notices.append(f"Skipped the last row, {quoted(label)} on line {body[-1].line}.")
            return body[:-1]
    return body


def _sheet(
    names: list[str] | None,
    body: list[Row],
    outline: Outline,
    delimiter: str | None,
    options: Options,
    notices: list[str],
) -> Sheet:
    width = outline.width
    if names is not None and len(names) == outline.filled - 1:
        names = ["", *names]
    texts = list(zip(*(_padded(row, width, delimiter) for row in body), strict=True))
    titles = [unicodedata.normalize("NFC", " ".join(name.split())) for name in names or []]
    titles += [""] * (width - len(titles))
    kept = [index for index in range(width) if titles[index] or any(map(str.strip, texts[index]))]
    titles, texts = [titles[index] for index in kept], [texts[index] for index in kept]
    while names and len(texts) > 1 and _UNNAMED_INDEX.fullmatch(titles[0]) and _is_index(texts[0]):
        notices.append("Left out the unnamed first column, which labels the rows.")
        del titles[0], texts[0]
    titles = [title or f"column {position}" for position, title in enumerate(titles, 1)]
    columns = typed_columns(titles, texts, options.decimal, delimiter, notices)
    if names is None and delimiter == "," and not (options.delimiter or options.decimal):
        _note_comma_pairs(columns, notices)
    return Sheet(columns, len(body), names is not None, [row.line for row in body])


def _padded(row: Row, width: int, delimiter: str | None) -> list[str]:
    cells = row.cells
    if len(cells) == width:
        return cells
    # With spaces between the cells, nothing shows which of them a short row lacks.
    if filled_length(cells) > width or delimiter == " ":
        raise InputError(
            f"line {row.line} has {counted(len(cells), 'cell')}, but other rows have {width}. "
            "Put quotes around a cell that contains the delimiter, and write NA for a missing "
            "one; or name the delimiter with --delimiter."
        )
    return (cells + [""] * width)[:width]


def _is_index(cells: tuple[str, ...]) -> bool:
    return all(cell.strip().isdecimal() or is_word(cell) for cell in cells)


def _note_comma_pairs(columns: list[Column], notices: list[str]) -> None:
    if len(columns) != 2 or not all(map(str.isdecimal, columns[1].cells or "?")):
        return
    if not (np.modf(columns[0].values)[0] == 0).all():
        return
    remedy = "Add --decimal , for one column with decimal commas"
    if any(re.match(r"0\d", cell) for cell in columns[1].cells or ()):
        raise InputError(f"its commas can be read in two ways. {remedy}, or --delimiter , for two.")
    notices.append(f"Read two columns of whole numbers. {remedy}.")
