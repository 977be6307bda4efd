"""What `check_initialization` returns, and how it prints."""

import dataclasses
import math
import textwrap

import numpy as np

from widelimit._support.phrases import counted
from widelimit._support.results import Result

_MOST_ROWS = 16  # With the problems, a table of so many fits one screen.
_LONGEST_NAME = 40


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerHealth(Result):
    """The outputs of one layer that has parameters, before any activation.

    Attributes
    ----------
    name
        As in ``named_modules()``, with the layer's class.
    rms
        Their root mean square. It is infinite if any of them overflows or is NaN.
    input_share
        Their variance between inputs, as a share of their mean square. It is about 1 for unrelated
        values, 0 if all inputs look alike, and None if no two inputs could be compared.
    gradient
        The norm of the gradient with respect to them, of a random unit vector times the model's
        outputs. None if no gradient reaches them.
    dead
        Of the ReLU that follows, the share of units that are off for every input; or None.
    saturated
        Of the tanh or sigmoid that follows, the share of values at which it has less than 2% of
        its greatest slope; or None.
    """

    name: str
    rms: float
    input_share: float | None = None
    gradient: float | None = None
    dead: float | None = None
    saturated: float | None = None

    @property
    def signal(self) -> float | None:
        """The standard deviation between inputs."""
        return None if self.input_share is None else self.rms * math.sqrt(self.input_share)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class InitializationCheck(Result):
    """Whether a model starts out trainable. Made by `check_initialization`.

    Attributes
    ----------
    passed
        Whether there is no problem.
    problems
        For each fault, what is wrong in which layers, and a remedy.
    layers
        A `LayerHealth` for each layer with parameters, in the order in which they run.
    notes
        What could not be judged, and why.
    method
        How the numbers were found.
    """

    passed: bool
    problems: tuple[str, ...]
    layers: tuple[LayerHealth, ...]
    notes: tuple[str, ...]
    method: str

    def __repr__(self) -> str:
        verdict = "passed" if self.passed else f"failed, {counted(len(self.problems), 'problem')}"
        places = np.linspace(0, len(self.layers) - 1, min(len(self.layers), _MOST_ROWS)).round()
        rows = [("Layer", "RMS", "Input share", "Gradient", "Dead or saturated")]
        rows += [_cells(self.layers[int(place)]) for place in places]
        width = max(len(row[0]) for row in rows)
        table = ["  {:{}}  {:>9}  {:>11}  {:>9}  {}".format(a, width, *rest) for a, *rest in rows]
        remarks = [*self.notes, self.method]
        if len(places) < len(self.layers):
            remarks.insert(0, f"These are {len(places)} of the {len(self.layers):,} in .layers.")
        lines = [f"Initialisation check: {verdict}", *(wrapped(p, "- ") for p in self.problems)]
        return "\n".join([*lines, *map(str.rstrip, table), wrapped(" ".join(remarks))])


def wrapped(text: str, bullet: str = "") -> str:
    indent = " " * (2 + len(bullet))
    return textwrap.fill(text, 100, initial_indent=f"  {bullet}", subsequent_indent=indent)


def _cells(layer: LayerHealth) -> tuple[str, str, str, str, str]:
    def number(value: float | None) -> str:
        return "-" if value is None else "overflow" if math.isinf(value) else f"{value:.3g}"

    name = layer.name if len(layer.name) <= _LONGEST_NAME else f"…{layer.name[1 - _LONGEST_NAME :]}"
    shares = {"dead": layer.dead, "saturated": layer.saturated}
    inactive = ", ".join(f"{v:.0%} {word}" for word, v in shares.items() if v is not None)
    return name, number(layer.rms), number(layer.input_share), number(layer.gradient), inactive
