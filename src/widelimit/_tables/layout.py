"""Turns rows of cells into named columns: comments, titles, totals and the index go here."""

import re
from collections.abc import Container, Iterable

import numpy as np

from widelimit._support.errors import InputError
from widelimit._support.phrases import counted
from widelimit._tables.cells import Cells, Grid, Row
from widelimit._tables.headers import Outline, filled_length, find_header, find_header_of_text
from widelimit._tables.numerals import is_number, is_word, typed_columns
from widelimit._tables.records import Options, Sheet, column_name, quoted, require_room

_SPREADSHEET_ERROR = re.compile(r"#([A-Z/0]+[!?]|N/A|#+)")
_HASH_LABEL = re.compile(r"#(\d+|[0-9a-fA-F]{3}|[0-9a-fA-F]{6})")
_SUMMARY = re.compile(r"((grand )?totals?|sum|summe|gesamt|average):?", re.IGNORECASE)
_UNNAMED_INDEX = re.compile(r"|Unnamed: 0(\.\d+)?")
_HASH_ROWS = "A row that starts with # needs quotes around its first cell."


def lay_out(
    split: Iterable[Row],
    delimiter: str | None,
    options: Options,
    notices: list[str],
    unquoted: Container[int] = (),
) -> Sheet:
    """`unquoted` holds the lines that start with a # outside quotes."""
    # In a single column, "" is a missing value. In a wider table it is an empty row.
    grid = Grid.of(r if not delimiter or filled_length(r.cells) else Row(r.line, []) for r in split)
    is_empty = grid.lengths == 0
    rows, comments = _apart_from_comments(grid[~is_empty], unquoted)
    hint = f" {_HASH_ROWS}" if comments else ""
    if not rows:
        raise InputError(f"it has no rows of data.{hint}")
    outline = Outline(rows)
    if not outline.numeric and not options.categories:
        raise InputError(
            f"it has only {'a header' if len(rows) == 1 else 'text'}, and no rows of numbers: line "
            f"{rows[-1].line} starts with {quoted(rows[-1].cells[0])}. If there are numbers, name "
            f"what parts them with --delimiter.{hint}"
        )
    like_data = np.array([_is_like_data(row, outline) for row in comments], bool)
    above = comments[comments.lines < rows[0].line]
    has_names = above and (options.header or not like_data[len(above) - 1])
    commented = _commented_header(above[-1], outline) if has_names else None
    header = None if options.header and commented else options.header
    if header is None and not commented and _repeats_names(rows[0], options):
        notices.append(f"Took line {rows[0].line} for column names, as in the training table.")
        header = True
    if outline.numeric:
        found, start = find_header(rows, outline, header, delimiter == " ", notices)
    else:
        found, start = find_header_of_text(rows, outline, header, options.names, notices)
    names = None if found is None else rows[found].cells
    if names is None and options.header is not False:
        names = commented
    if skipped := rows[:start][np.arange(start) != found]:
        notices.append(
            f"Skipped {counted(len(skipped), 'line')} of titles or units above the data, from "
            f"line {skipped[0].line}: {quoted(' '.join(skipped[0].cells).strip())}."
        )
    body = _without_totals(rows[start:], notices)
    if not body:
        raise InputError(f"it has a header, but no rows of data.{hint}")
    if inside := comments[like_data | (comments.lines > rows[found or 0].line)]:
        line = inside[0].line
        notices.append(f"Skipped {counted(len(inside), 'comment')} (#), from line {line}.")
        notices += [_HASH_ROWS] if like_data.any() and 0 not in outline.numeric else []
    empty = grid.lines[is_empty]
    # A workbook or a single column has no separators to show an empty row, only a gap.
    if not delimiter and (len(grid) < 3 or 1 in np.diff(grid.lines)):
        empty = np.setdiff1d(np.arange(rows[0].line, body[-1].line), grid.lines, assume_unique=True)
    if len(empty := empty[empty > (rows[start - 1].line if start else 0)]):
        notices.append(f"Skipped {counted(len(empty), 'empty row')}, from line {empty[0]}.")
    titles, texts = _named_texts(names, _texts(body, outline.width, delimiter), outline, notices)
    columns = list(typed_columns(titles, texts, options.decimal, delimiter))
    sheet = Sheet(columns, len(body), names is not None, notices, body.lines, empty, delimiter)
    if names is None and delimiter == "," and not (options.delimiter or options.decimal):
        _note_comma_pairs(sheet)
    return sheet


def _apart_from_comments(rows: Grid, unquoted: Container[int]) -> tuple[Grid, Grid]:
    """A leading # may also belong to a cell: #DIV/0!, or a label such as #12 or "#rain"."""
    marked = np.array([text.lstrip().startswith("#") for text in rows.texts], bool)
    plain = rows[~marked]
    labelled = not any(is_number(row.cells[0]) for row in plain[-20:])
    width = len((plain or rows)[-1].cells) if rows else 0

    def is_comment(row: Row) -> bool:
        first, *rest = row.cells
        is_error = _SPREADSHEET_ERROR.fullmatch(first.strip()) and (rest or first[-1] != "#")
        if row.line in unquoted:
            is_label = labelled and _HASH_LABEL.fullmatch(first) and any(map(is_number, rest))
        else:
            has_values = any(cell.strip() and not is_word(cell) for cell in rest)
            is_label = has_values and (labelled or is_word(first.lstrip("# ")))
        return len(row.cells) != width or not (is_error or is_label)

    marked[marked.copy()] = list(map(is_comment, rows[marked]))
    return rows[~marked], rows[marked]


def _is_like_data(comment: Row, outline: Outline) -> bool:
    cells = [comment.cells[0].lstrip().lstrip("#"), *comment.cells[1:]]
    row = Row(comment.line, cells[len(cells) > outline.width and not cells[0] :])
    return len(row.cells) <= outline.width and bool(outline.numbers(row)) and not outline.words(row)


def _repeats_names(row: Row, options: Options) -> bool:
    """Whether it has numbers, which are the training table's names or all but one of them."""
    names, cells = iter(options.names), [cell.strip() for cell in row.cells]
    enough = len(cells) >= len(options.names) - 1 and any(map(is_number, cells))
    return enough and all(cell in names for cell in cells)


def _commented_header(comment: Row, outline: Outline) -> list[str] | None:
    """The names in a comment just above the data, where numpy.savetxt puts them."""
    cells = [comment.cells[0].lstrip().lstrip("#"), *comment.cells[1:]]
    text = " ".join(cells)
    for names in (re.split("[,;]", text), cells, cells[not cells[0] :], text.split()):
        if filled_length(names) == outline.filled and not all(map(is_number, names)):
            return names
    return None


def _without_totals(body: Grid, notices: list[str]) -> Grid:
    if len(body) > 2:
        label = next((cell.strip() for cell in body[-1].cells if cell.strip()), "")
        if _SUMMARY.fullmatch(label) and not any(label in row.cells for row in body[:-1]):
            notices.append(f"Skipped the last row, {quoted(label)} on line {body[-1].line}.")
            return body[:-1]
    return body


def _texts(body: Grid, width: int, delimiter: str | None) -> list[Cells]:
    for line, cells in body[body.lengths != width]:
        # With spaces between the cells, nothing shows which of them a short row lacks.
        if filled_length(cells) > width or delimiter == " ":
            raise InputError(
                f"line {line} has {counted(len(cells), 'cell')}, but other rows have {width}. "
                "Put quotes around a cell that contains the delimiter, and write NA for a missing "
                "one; or name the delimiter with --delimiter."
            )
    require_room(cells=len(body) * width - int(body.lengths.sum()))  # For filling up short rows.
    return body.columns(width)


def _named_texts(
    names: list[str] | None, texts: list[Cells], outline: Outline, notices: list[str]
) -> tuple[list[str], list[Cells]]:
    width = outline.width
    if names is not None and len(names) == outline.filled - 1:
        names = ["", *names]
    titles = [column_name(name) for name in names or []]
    titles += [""] * (width - len(titles))
    kept = [index for index in range(width) if titles[index] or any(map(str.strip, texts[index]))]
    titles, texts = [titles[index] for index in kept], [texts[index] for index in kept]
    while names and len(texts) > 1 and _UNNAMED_INDEX.fullmatch(titles[0]) and _is_index(texts[0]):
        notices.append("Left out the unnamed first column, which labels the rows.")
        del titles[0], texts[0]
    return [title or f"column {position}" for position, title in enumerate(titles, 1)], texts


def _is_index(cells: Cells) -> bool:
    return all(cell.strip().isdecimal() or is_word(cell) for cell in cells)


def _note_comma_pairs(sheet: Sheet) -> None:
    whole, fractions = sheet.columns[0].values, len(sheet.columns) == 2 and sheet.columns[1].cells
    if not fractions or not all(map(str.isdecimal, fractions)) or np.modf(whole)[0].any():
        return
    remedy = "Add --decimal , for one column with decimal commas"
    if any(re.match(r"0\d", cell) for cell in fractions):
        raise InputError(f"its commas can be read in two ways. {remedy}, or --delimiter , for two.")
    sheet.notices.append(f"Read two columns of whole numbers. {remedy}.")
