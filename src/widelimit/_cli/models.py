"""From the options and what --model names to the network and inputs that a command takes."""

import contextlib
import dataclasses
import io
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import widelimit as wl
from widelimit._cli import user_code
from widelimit._cli.outputs import claim_input
from widelimit._cli.terminal import notice
from widelimit._limit.families import arranged, limit_of
from widelimit._support.errors import FloatRangeError, InputError, NotCoveredError
from widelimit._tables.prediction import read_table_and_target

_DEFAULT_WIDTH = 256


@dataclasses.dataclass
class Model:
    """A network or a PyTorch module, with the shape of its inputs if they are not vectors."""

    made: Any
    shape: tuple[int, ...] = ()
    reference: str | None = None  # The value of --model.
    family: "wl.TorchModel | None" = None  # If more modules like `made` can be drawn.
    width: int | None = None  # If a function made it.
    is_standardized: bool = False  # Whether --standardize is given.

    def read(self, file: str | None, options: Any, example_rows: int = 0) -> wl.Table:
        """The table in `file`, or the first rows of the built-in example.

        With --model, a .npy file may also hold images or sequences. It then sets the shape.
        """
        if file is None:
            from widelimit._studies import INPUTS

            source = _as_file(INPUTS[:example_rows])
        else:
            claim_input(source := file)
            if self.reference and (array := _array_with_positions(file)) is not None:
                source = _as_file(array.reshape(len(array), -1))
                self.shape = self.shape or array.shape[1:]
        return self._announced(wl.read_table(source, **vars(options)))

    def read_with_target(self, file: str | None, options: Any, target: str) -> tuple[wl.Table, Any]:
        if file is None:
            raise InputError("--target names a column of FILE, so give one.")
        claim_input(file)
        table, targets = read_table_and_target(file, target, **vars(options))
        return self._announced(table), targets

    def for_limit(self, rows: Any, *more_rows: Any) -> tuple[Any, ...]:
        """A widelimit network, and the rows of each table as its inputs.

        Rows are in the layout of the model as it was given, and the network takes channels last.
        """
        batches = [self._shaped(each) for each in (rows, *more_rows)]
        if not _is_module(self.made):
            return self.made, *batches
        self._require_fit(rows)
        refusal = None
        if self.family:
            try:
                net, layout = limit_of(self.family, batches[0])
                return net, *(arranged(layout, each) for each in batches)
            except NotCoveredError as reason:
                refusal = reason.__cause__ or reason
        found = self._converted(batches[0], refusal)
        if not found.layout_notes:  # Tables keep their names.
            return found.net, *batches
        return found.net, *(found.inputs(np.asarray(each)) for each in batches)

    def for_either(self, rows: Any) -> tuple[Any, ...]:
        """The `TorchModel` itself if there is one, and otherwise `for_limit`."""
        if not self.family:
            return self.for_limit(rows)
        self._require_fit(rows)
        return self.family, self._shaped(rows)

    def announce_rescaling(self, net: Any) -> None:
        if net is self.family or not self.width:
            return
        if self.family:
            notice(
                f"This rescales the network that has the limit of {self.reference}. It leaves out "
                "what vanishes with the width, such as PyTorch's default biases, so the modules "
                "may be farther from the limit. --of outputs, without --depths, measures the "
                "modules."
            )
        else:
            notice(
                f"{self.reference} was called once, at width {self.width}. Other widths rescale "
                "that network's hidden layers."
            )

    def _announced(self, table: wl.Table) -> wl.Table:
        """Token ids have no scale, so they get no advice on it."""
        others = tuple(each for each in table.notices if "--standardize" not in each)
        if others != table.notices and _is_module(self.made) and self._takes_ids(table):
            table = dataclasses.replace(table, notices=others)
        for message in table.notices:
            notice(message)
        return table

    def _shaped(self, rows: Any) -> Any:
        if not self.shape:
            return rows
        values, size = np.asarray(rows), math.prod(self.shape)
        if values.shape[1] != size:
            raise InputError(
                f"--shape {','.join(map(str, self.shape))} needs {size:,} columns, but "
                f"{values.shape[1]:,} were read. Change it, or choose columns with --columns."
            )
        return values.reshape(len(values), *self.shape)

    def _converted(self, x: Any, refusal: BaseException | None) -> Any:
        """The one module's network. `refusal` says why the family's limit does not serve."""
        from widelimit._torch.reading.conversion import announce, converted

        try:
            if self.family and not self.family._is_plain:
                raise InputError("it has an output option.")
            found = converted(self.made, np.shape(x)[1:])
        except InputError as reason:
            remedy = "" if self.family else ", if --model names a function of the width"
            raise NotCoveredError(
                f"This needs the limit of {self.reference}, which is not known: "
                f"{refusal or reason} The commands report and sample take any module{remedy}."
            ) from reason
        if refusal:
            notice(f"{refusal} So this is for one module, of width {self.width}, by from_torch.")
        announce(found.notes)
        return found

    def _takes_ids(self, rows: Any) -> bool:
        from widelimit._torch.running import calls

        with user_code.running("The module"):
            return calls.takes_ids(self._copy, np.shape(self._shaped(rows)))

    def _copy(self) -> Any:
        from widelimit._torch.running import calls, signature

        if self.family:
            return self.family._copy(self.family._signature)
        return calls.float64_copy(self.made, signature.Signature())

    def _require_fit(self, rows: Any) -> None:
        """Otherwise inputs of the wrong kind would be taken for a module without a limit."""
        from widelimit._torch.running import calls, global_state

        x = calls.checked_inputs(self._shaped(rows))
        if calls.is_lazy(self.made):  # It has no size yet that could fail to fit.
            return
        if self.is_standardized and self._takes_ids(rows):
            raise InputError(
                f"{self.reference} takes whole numbers, such as token ids, which --standardize "
                "would destroy. Leave it out."
            )
        with global_state.borrowed(), user_code.running("The module"):
            try:
                calls.trial_inputs(self._copy(), x)
            except FloatRangeError:
                return  # The limit may still be in range, and has its own check.
            except InputError as reason:
                advice = "Check --columns and --shape."
                if self._takes_ids(rows):
                    advice = "It takes token ids: whole numbers from 0, within its vocabulary."
                raise InputError(f"{reason} {advice}") from reason


def load(reference: str, width: int | None, shape: tuple[int, ...], seed: int) -> Model:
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
        if family := found if isinstance(found, wl.TorchModel) else None:
            make, width = family.make, family.width
            with user_code.running(f"{reference}.make({width})"):
                found = make(width)
    if _is_module(found):
        if make and width and not family:
            family = wl.TorchModel(make, width=width)
        return Model(found, shape, reference, family, width)
    if not isinstance(found, wl.MLP | wl.layers.Sequential):
        raise InputError(
            f"--model must name an MLP, a layers.Sequential, an nn.Module, or a function of the "
            f"width that returns one; {reference} gives an object of type {type(found).__name__}."
        )
    return Model(found, shape, reference, None, width)


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """`from_torch` measures a module's random weights, so --seed must decide them too.

    A module may be built as its file is imported, so PyTorch is seeded first, if it is installed.
    Layers that cannot fit in memory are refused meanwhile.
    """
    from widelimit._torch.running.calls import within_memory
    from widelimit._torch.running.global_state import SEEDS, saved_generators, seed_generators

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError):
            stack.enter_context(saved_generators())
            stack.enter_context(within_memory())
            seed_generators(seed % SEEDS)
        yield


def _is_module(value: Any) -> bool:
    nn = sys.modules.get("torch.nn")
    return nn is not None and isinstance(value, nn.Module)


def _array_with_positions(file: str) -> Any:
    """The array in a .npy file, if it has over two axes. Other files are left to the reader."""
    with contextlib.suppress(OSError, ValueError, EOFError, RuntimeError):
        if (path := Path(file).expanduser()).suffix.lower() == ".npy" and path.is_file():
            array = np.lib.format.open_memmap(path, mode="r")
            is_alone = array.offset + array.nbytes == path.stat().st_size
            return array if array.ndim > 2 and array.size and is_alone else None
    return None


def _as_file(array: Any) -> Any:
    """So that the table's options apply to it too."""
    stream = io.BytesIO()
    np.save(stream, array)
    stream.seek(0)
    return stream
