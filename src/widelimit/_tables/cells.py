"""Holds cells joined into long strings, since a string for each takes 60 bytes more a cell."""

import array
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from widelimit._support.parallel import spans

_JOINT = "\0"  # No cell has one: it is removed from text, and a workbook cannot hold it.
_BLOCK = 2**14  # The cells of a grid, or the characters of a column, that are split at a time.


class Row(NamedTuple):
    line: int  # As an editor or a spreadsheet numbers it.
    cells: list[str]


def filled_length(cells: list[str]) -> int:
    """The length without trailing empty cells."""
    return next((at for at in range(len(cells), 0, -1) if cells[at - 1].strip()), 0)


@dataclasses.dataclass(eq=False, slots=True)
class Cells:
    """The cells of a column."""

    text: str
    size: int

    @classmethod
    def of(cls, cells: Iterable[str]) -> "Cells":
        return cls(text := _JOINT.join(cells), text.count(_JOINT) + 1)

    def __iter__(self) -> Iterator[str]:
        start = 0
        while (stop := self.text.find(_JOINT, start + _BLOCK)) >= 0:
            yield from self.text[start:stop].split(_JOINT)
            start = stop + 1
        yield from self.text[start:].split(_JOINT)


@dataclasses.dataclass(eq=False)
class Grid(Sequence[Row]):
    """Rows of any lengths."""

    texts: NDArray[np.object_]  # The joined cells of each row.
    lines: NDArray[np.intc]
    lengths: NDArray[np.intc]

    @classmethod
    def of(cls, rows: Iterable[Row]) -> "Grid":
        texts, lines, lengths = [], array.array("i"), array.array("i")
        for line, cells in rows:
            texts.append(_JOINT.join(cells))
            lines.append(line)
            lengths.append(len(cells))
        return cls(np.array(texts, object), np.asarray(lines), np.asarray(lengths))

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, which: Any) -> Any:
        """A row for an index, and a grid for a slice or a mask."""
        if not isinstance(which, int):
            return Grid(self.texts[which], self.lines[which], self.lengths[which])
        cells = self.texts[which].split(_JOINT) if self.lengths[which] else []
        return Row(int(self.lines[which]), cells)

    def columns(self, width: int) -> list[Cells]:
        """Short rows are filled up with empty cells, and long ones are cut."""
        pieces: list[list[str]] = [[] for _ in range(width)]
        for span in spans(len(self), max(16, _BLOCK // width)):
            block = self[span]
            texts = block.texts.tolist()
            for at in np.flatnonzero(block.lengths != width).tolist():
                texts[at] = _JOINT.join((block[at].cells + [""] * width)[:width])
            cells = _JOINT.join(texts).split(_JOINT)
            for index, column in enumerate(pieces):
                column.append(_JOINT.join(cells[index::width]))
        # Each column's pieces are freed as soon as they are joined.
        return [Cells(_JOINT.join(pieces.pop()), len(self)) for _ in range(width)][::-1]
