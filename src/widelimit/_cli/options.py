"""The options that several commands share, in groups."""

import contextlib
import dataclasses
import functools
import inspect
import io
import logging
import re
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import widelimit as wl
from widelimit._cli import models
from widelimit._cli.outputs import claim_input
from widelimit._cli.terminal import announcing_compilation, notice
from widelimit._support.errors import InputError, ResourceError, WidelimitError, import_extra

if TYPE_CHECKING:
    from widelimit._support.parallel import Runner

FILE_HELP = "One input in each row: text, .xlsx, Parquet, .npy, .npz or .gz; - for standard input."
_CONNECT_SECONDS = 10


def _option(panel: str, text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **settings)


_network, _table, _running = (
    functools.partial(_option, panel) for panel in ("Network", "Table", "Running")
)
Effort = Annotated[float, typer.Option(help="More sampling narrows the distance's bracket.")]
Seed = Annotated[int, _running("One seed gives one result.", min=0, metavar="N")]


def numbers(text: str, flag: str) -> list[float]:
    """A list such as "16,64". Whole numbers stay integers."""
    try:
        values = [float(item) for item in re.findall(r"[^,\s]+", text.strip("[] "))]
    except ValueError:
        raise InputError(f"{flag} takes numbers with commas between them; got {text!r}.") from None
    return [int(value) if value.is_integer() else value for value in values]


def whole_numbers(text: str, flag: str) -> list[int]:
    from widelimit._support import checks

    return [checks.integer(value, f"Each value of {flag}") for value in numbers(text, flag)]


@dataclasses.dataclass(frozen=True)
class NetworkOptions:
    context: typer.Context
    hidden: Annotated[str, _network("Hidden widths; '' for none.", metavar="N,N")] = "256,256"
    outputs: Annotated[int, _network("Output units.", metavar="N")] = 1
    activation: Annotated[
        str, _network("Such as tanh, gelu or leaky_relu:slope=0.2.", metavar="NAME")
    ] = "relu"
    weight_variance: Annotated[
        str, _network("Times 1/fan-in. One, or one per affine layer.", metavar="V")
    ] = "1"
    bias_variance: Annotated[str, _network("One, or one per affine layer.", metavar="V")] = "0"
    weights: Annotated[
        str, _network("gaussian, uniform, rademacher or truncated_normal.", metavar="LAW")
    ] = "gaussian"

    model: Annotated[
        str | None,
        _network(
            "Your own network, nn.Module, or function of the width (--hidden) that returns one: "
            "package.module:name or file.py:name.",
            metavar="NAME",
        ),
    ] = None
    shape: Annotated[
        str | None,
        _network(
            "With --model, read each row as an array. Channels come last for a widelimit network "
            "(8,8,3); a PyTorch module has its own layout (3,8,8).",
            metavar="N,N",
        ),
    ] = None

    @property
    def given(self) -> set[str]:
        """The options on the command line, even those that it sets to their defaults."""
        sources = {name: self.context.get_parameter_source(name) for name in vars(self)}
        return {name for name, source in sources.items() if source and source.name != "DEFAULT"}

    def load(self, seed: int) -> models.Model:
        if self.model is None:
            if self.shape is not None:
                raise InputError("--shape needs --model, since an MLP takes flat rows.")
            return models.Model(self._mlp())
        if others := sorted(self.given - {"model", "shape", "hidden"}):
            flags = " and ".join(f"--{name.replace('_', '-')}" for name in others)
            raise InputError(f"--model describes the whole network. Leave out {flags}.")
        widths = whole_numbers(self.hidden, "--hidden") if "hidden" in self.given else [None]
        if len(widths) != 1:
            raise InputError(f"With --model, --hidden takes one width; got {self.hidden!r}.")
        shape = tuple(whole_numbers(self.shape or "", "--shape"))
        model = models.load(self.model, widths[0], shape or None, seed)
        return dataclasses.replace(model, is_standardized=self.context.params["standardize"])

    def _mlp(self) -> "wl.MLP":
        weight_variance = numbers(self.weight_variance, "--weight-variance")
        bias_variance = numbers(self.bias_variance, "--bias-variance")
        return wl.MLP(
            whole_numbers(self.hidden, "--hidden"),
            outputs=self.outputs,
            activation=_activation(self.activation),
            weight_variance=weight_variance[0] if len(weight_variance) == 1 else weight_variance,
            bias_variance=bias_variance[0] if len(bias_variance) == 1 else bias_variance,
            weights=self.weights,
        )


def _activation(text: str) -> "wl.Activation":
    """Reads "elu:alpha=2", and "elu(alpha=2)" as reports write it."""
    name, *settings = re.split(r"[:(,]", text.strip().removesuffix(")"))
    try:
        pairs = (setting.split("=") for setting in settings if setting)
        parameters = {key.strip(): float(value) for key, value in pairs}
    except ValueError:
        raise InputError(
            f"--activation takes a name, or name:parameter=number; got {text!r}."
        ) from None
    return wl.activation(name.lower(), **parameters)


@dataclasses.dataclass(frozen=True)
class TableOptions:
    columns: Annotated[
        str | None, _table("Names, or positions from 1: a,b or 1,3-5.", metavar="LIST")
    ] = None
    rows: Annotated[str | None, _table("The first N rows, or a range: 11-20.", metavar="N")] = None
    drop_missing: Annotated[
        bool, _table("Leave out rows with a missing cell.", "--drop-missing")
    ] = False
    standardize: Annotated[
        bool, _table("Give each column mean 0 and variance 1.", "--standardize")
    ] = False
    categories: Annotated[
        str | None, _table("Columns of categories, like --columns; '' for none.", metavar="LIST")
    ] = None
    missing: Annotated[
        str | None,
        _table("What marks a missing cell: NA,-999; '' if NA is a label.", metavar="LIST"),
    ] = None
    delimiter: Annotated[str | None, _table("A character, tab or space.", metavar="CHAR")] = None
    decimal: Annotated[str | None, _table("The decimal mark: . or ,", metavar="CHAR")] = None
    header: Annotated[bool | None, _table("Whether a row of names comes first.")] = None
    skip_lines: Annotated[int, _table("Lines to pass over at the top.", metavar="N")] = 0
    encoding: Annotated[str | None, _table("Such as cp1251.", metavar="NAME")] = None
    sheet: Annotated[str | None, _table("A worksheet, or a .npz array.", metavar="NAME")] = None

    def read_for(
        self, model: models.Model, file: str | None, example_rows: int = 0
    ) -> tuple[models.Model, "wl.Table"]:
        """The table in `file`, or the first rows of the built-in example.

        With --model, a .npy file may also hold images or sequences. It then sets the shape.
        """
        if file is None:
            from widelimit._studies import INPUTS

            source = _as_file(INPUTS[:example_rows])
        else:
            claim_input(source := file)
            if model.reference and (array := _array_with_positions(file)) is not None:
                source = _as_file(array.reshape(len(array), -1))
                model = dataclasses.replace(model, shape=model.shape or array.shape[1:])
        return model, _announced(wl.read_table(source, **vars(self)), model)

    def read_with_target(
        self, file: str | None, target: str, model: models.Model | None = None
    ) -> tuple["wl.Table", Any]:
        from widelimit._tables.prediction import read_table_and_target

        if file is None:
            raise InputError("--target names a column of FILE, so give one.")
        claim_input(file)
        table, targets = read_table_and_target(file, target, **vars(self))
        return _announced(table, model), targets


def _announced(table: "wl.Table", model: models.Model | None) -> "wl.Table":
    """Token ids have no scale, so they get no advice on it."""
    others = tuple(each for each in table.notices if "--standardize" not in each)
    if model and others != table.notices and model.takes_ids(table):
        table = dataclasses.replace(table, notices=others)
    for message in table.notices:
        notice(message)
    return table


def _array_with_positions(file: str) -> Any:
    """The array in a .npy file, if it has over two axes. Other files are left to the reader."""
    import numpy as np

    with contextlib.suppress(OSError, ValueError, EOFError, RuntimeError):
        if (path := Path(file).expanduser()).suffix.lower() == ".npy" and path.is_file():
            array = np.lib.format.open_memmap(path, mode="r")
            is_alone = array.offset + array.nbytes == path.stat().st_size
            return array if array.ndim > 2 and array.size and is_alone else None
    return None


def _as_file(array: Any) -> Any:
    """So that the table's options apply to it too."""
    import numpy as np

    stream = io.BytesIO()
    np.save(stream, array)
    stream.seek(0)
    return stream


@dataclasses.dataclass(frozen=True)
class RunOptions:
    seed: Seed = 0
    workers: Annotated[int | None, _running("Cores to use; all by default.", metavar="N")] = None
    scheduler: Annotated[
        str | None, _running("Compute on this Dask cluster.", metavar="ADDRESS")
    ] = None

    @contextlib.contextmanager
    def start(self) -> Iterator["Runner"]:
        from widelimit._support.parallel import Runner

        with announcing_compilation(), _connected(self.scheduler) as client:
            yield Runner(self.workers, client, progress=True)


@contextlib.contextmanager
def _connected(address: str | None) -> Iterator[Any]:
    """A Dask client, or None without an address."""
    if address is None:
        yield None
        return
    distributed = import_extra("distributed", "dask")
    with contextlib.ExitStack() as stack:
        # Dask's loggers print a traceback for each failure that the client also raises.
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        try:
            client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"No Dask scheduler answers at {address} ({error}). Start one with: dask scheduler"
            ) from error
        stack.enter_context(client)
        try:
            if not client.nthreads():
                notice(
                    f"Waiting for a worker. Start one with: dask worker {client.scheduler.address}"
                )
            yield client
        except WidelimitError:
            raise
        except distributed.KilledWorker as error:
            raise ResourceError(
                "One task ended every Dask worker that tried it. Their logs say why; most often "
                "they ran out of memory."
            ) from error
        except Exception as error:
            # Dask raises one of several errors, depending on the call that meets the loss.
            if client.status == "running" and not isinstance(error, CancelledError):
                raise
            raise InputError(
                f"Lost the Dask scheduler at {address}. Start it again, and repeat the command."
            ) from error


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the fields of each dataclass parameter as options of their own."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: each.annotation
        for name, each in parameters.items()
        if dataclasses.is_dataclass(each.annotation)
    }
    flat = {name: each for name, each in parameters.items() if name not in groups}
    for group in groups.values():
        flat |= inspect.signature(group).parameters

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, group in groups.items():
            fields = inspect.signature(group).parameters
            values[name] = group(**{field: values[field] for field in fields})
        command(**{name: values[name] for name in parameters})

    keywords = [each.replace(kind=each.KEYWORD_ONLY) for each in flat.values()]
    vars(run)["__signature__"] = inspect.Signature(keywords)
    run.__annotations__ = {each.name: each.annotation for each in keywords}
    return run
