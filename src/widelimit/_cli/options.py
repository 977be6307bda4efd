"""The options that several commands share, in groups."""

import contextlib
import dataclasses
import functools
import inspect
import logging
import re
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import widelimit as wl
from widelimit._cli.terminal import announcing_compilation, notice
from widelimit._support.errors import InputError, ResourceError, WidelimitError, import_extra

if TYPE_CHECKING:
    from widelimit._cli.models import Model
    from widelimit._support.parallel import Runner

FILE_HELP = "One input in each row: text, .xlsx, Parquet, .npy, .npz or .gz; - for standard input."
_MODEL_HELP = (
    "Your own network, nn.Module, or function of the width (--hidden) that returns one: "
    "package.module:name or file.py:name."
)
_SHAPE_HELP = (
    "With --model, read each row as an array. Channels come last for a widelimit network "
    "(8,8,3); a PyTorch module has its own layout (3,8,8)."
)
_CONNECT_SECONDS = 10


def option(metavar: str | None, text: str, *names: str, **settings: Any) -> Any:
    """`metavar` stands for the value in --help. A flag has none, and choices show themselves."""
    return typer.Option(*names, metavar=metavar, help=text, **settings)


_network, _table, _running = (
    functools.partial(option, rich_help_panel=panel) for panel in ("Network", "Table", "Running")
)
Effort = Annotated[float, option("X", "More sampling narrows the distance's bracket.")]
KernelKind = Literal["nngp", "ntk"]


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
    hidden: Annotated[str, _network("N,N", "Hidden widths; '' for none.")] = "256,256"
    outputs: Annotated[int, _network("N", "Output units.")] = 1
    activation: Annotated[str, _network("NAME", "Such as tanh, gelu or leaky_relu:slope=0.2.")] = (
        "relu"
    )
    weight_variance: Annotated[
        str, _network("V", "Times 1/fan-in. One, or one per affine layer.")
    ] = "1"
    bias_variance: Annotated[str, _network("V", "One, or one per affine layer.")] = "0"
    weights: Annotated[
        str, _network("LAW", "gaussian, uniform, rademacher or truncated_normal.")
    ] = "gaussian"
    model: Annotated[str | None, _network("NAME", _MODEL_HELP)] = None
    shape: Annotated[str | None, _network("N,N", _SHAPE_HELP)] = None

    @property
    def given(self) -> set[str]:
        """The options on the command line, even those that it sets to their defaults."""
        sources = {name: self.context.get_parameter_source(name) for name in vars(self)}
        return {name for name, source in sources.items() if source and source.name != "DEFAULT"}

    def load(self, seed: int) -> "Model":
        from widelimit._cli import models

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
        model = models.load(self.model, widths[0], shape, seed)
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
    columns: Annotated[str | None, _table("LIST", "Names, or positions from 1: a,b or 1,3-5.")] = (
        None
    )
    rows: Annotated[str | None, _table("N", "The first N rows, or a range: 11-20.")] = None
    drop_missing: Annotated[
        bool, _table(None, "Leave out rows with a missing cell.", "--drop-missing")
    ] = False
    standardize: Annotated[
        bool, _table(None, "Give each column mean 0 and variance 1.", "--standardize")
    ] = False
    categories: Annotated[
        str | None, _table("LIST", "Columns of categories, like --columns; '' for none.")
    ] = None
    missing: Annotated[
        str | None, _table("LIST", "What marks a missing cell: NA,-999; '' if NA is a label.")
    ] = None
    delimiter: Annotated[str | None, _table("CHAR", "A character, tab or space.")] = None
    decimal: Annotated[str | None, _table("CHAR", "The decimal mark: . or ,")] = None
    header: Annotated[bool | None, _table(None, "Whether a row of names comes first.")] = None
    skip_lines: Annotated[int, _table("N", "Lines to pass over at the top.")] = 0
    encoding: Annotated[str | None, _table("NAME", "Such as cp1251.")] = None
    sheet: Annotated[str | None, _table("NAME", "A worksheet, or a .npz array.")] = None


@dataclasses.dataclass(frozen=True)
class RunOptions:
    seed: Annotated[int, _running("N", "One seed gives one result.", min=0)] = 0
    workers: Annotated[int | None, _running("N", "Cores to use; all by default.")] = None
    scheduler: Annotated[str | None, _running("ADDRESS", "Compute on this Dask cluster.")] = None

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
