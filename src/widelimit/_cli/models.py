"""From what --model names to what a command computes with."""

import contextlib
import dataclasses
import math
import sys
from collections.abc import Iterator
from typing import Any

import widelimit as wl
from widelimit._cli import user_code
from widelimit._cli.terminal import notice
from widelimit._support.errors import FloatRangeError, InputError, NotCoveredError

_DEFAULT_WIDTH = 256


@dataclasses.dataclass(frozen=True)
class Model:
    """A network or a PyTorch module, with the shape of its inputs if they are not vectors."""

    made: Any
    shape: tuple[int, ...] | None = None
    reference: str | None = None  # The value of --model.
    sampled: "wl.TorchModel | None" = None  # If more modules like `made` can be drawn.
    width: int | None = None  # If a function made it.

    def for_limit(self, rows: Any, *more_rows: Any) -> tuple[Any, ...]:
        """A widelimit network, and the rows of each table as its inputs.

        Rows are in the layout of the model as it was given, and the network takes channels last.
        """
        import numpy as np

        batches = [self._shaped(each) for each in (rows, *more_rows)]
        if not _is_module(self.made):
            return self.made, *batches
        _require_fit(self.made, batches[0])
        found = self._converted(batches[0])
        if not found.layout_notes:  # Tables keep their names.
            return found.net, *batches
        return found.net, *(found.inputs(np.asarray(each)) for each in batches)

    def for_sampling(self, rows: Any) -> tuple[Any, ...]:
        return (self.sampled, self._shaped(rows)) if self.sampled else self.for_limit(rows)

    def for_either(self, rows: Any) -> tuple[Any, ...]:
        """`for_limit`, or `for_sampling` if the module has no known limit."""
        try:
            return self.for_limit(rows)
        except NotCoveredError as refusal:
            if not self.sampled:
                raise
            notice(f"{self.reference} is sampled, since it has no known limit. {refusal.__cause__}")
            return self.for_sampling(rows)

    def _shaped(self, rows: Any) -> Any:
        import numpy as np

        if not self.shape:
            return rows
        values, size = np.asarray(rows), math.prod(self.shape)
        if values.shape[1] != size:
            raise InputError(
                f"--shape {','.join(map(str, self.shape))} needs {size:,} columns, but "
                f"{values.shape[1]:,} were read. Change it, or choose columns with --columns."
            )
        return values.reshape(len(values), *self.shape)

    def _converted(self, x: Any) -> Any:
        import numpy as np

        from widelimit._torch.reading.conversion import announce, converted

        try:
            found = converted(self.made, np.shape(x)[1:])
        except InputError as reason:
            remedy = "" if self.sampled else ", if --model names a function of the width"
            raise NotCoveredError(
                f"This needs the limit of {self.reference}, which from_torch refuses: {reason} "
                f"The commands report and sample take any module{remedy}."
            ) from reason
        announce(found.notes)
        return found


def load(reference: str, width: int | None, shape: tuple[int, ...] | None, seed: int) -> Model:
    """`width` is that of --hidden, if it was given."""
    with _seeded(seed):
        found = user_code.find(reference)
        make = found if callable(found) and not _is_module(found) else None
        if width and not make:
            raise InputError(
                f"{reference} has its own widths, so --hidden does not apply. Leave it out, or "
                "name a function of the width."
            )
        if make:
            width = width or _DEFAULT_WIDTH
            with user_code.running(f"{reference}({width})"):
                found = make(width)
        if isinstance(found, wl.TorchModel):
            make, width = found.make, found.width
            with user_code.running(f"{reference}.make({width})"):
                found = make(width)
    if _is_module(found):
        sampled = wl.TorchModel(make, width=width) if make and width else None
        return Model(found, shape, reference, sampled, width)
    if not isinstance(found, wl.MLP | wl.layers.Sequential):
        raise InputError(
            f"--model must name an MLP, a layers.Sequential, an nn.Module, or a function of the "
            f"width that returns one; {reference} gives an object of type {type(found).__name__}."
        )
    return Model(found, shape, reference, None, width)


def announce_rescaling(model: Model, net: Any) -> None:
    if model.width and not isinstance(net, wl.TorchModel):
        notice(
            f"{model.reference} was called once, at width {model.width}. Other widths rescale that "
            "network's hidden layers."
        )


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """`from_torch` measures a module's random weights, so --seed must decide them too.

    A module may be built as its file is imported, so PyTorch is seeded first, if it is installed.
    Layers that cannot fit in memory are refused meanwhile.
    """
    from widelimit._torch.running.global_state import SEEDS, saved_generators, seed_generators
    from widelimit._torch.running.model import within_memory

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError):
            stack.enter_context(saved_generators())
            stack.enter_context(within_memory())
            seed_generators(seed % SEEDS)
        yield


def _is_module(value: Any) -> bool:
    nn = sys.modules.get("torch.nn")
    return nn is not None and isinstance(value, nn.Module)


def _require_fit(module: Any, x: Any) -> None:
    """Otherwise inputs of the wrong size would be taken for a module without a limit."""
    from widelimit._torch.running import calls
    from widelimit._torch.running.global_state import borrowed

    rows = calls.checked_inputs(x)[:2]
    try:
        with borrowed(), user_code.running("The module"):
            calls.run(calls.float64_copy(module), rows)
    except FloatRangeError:
        return  # The limit may still be in range, and has its own check.
    except InputError as reason:
        raise InputError(f"{reason} Check --columns and --shape.") from reason
