"""A family of PyTorch modules, and the checks that come before any of them is sampled."""

import contextlib
import copy
import dataclasses
import functools
import logging
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from widelimit._networks import Network
from widelimit._networks.affine import MAX_WIDTH
from widelimit._support import checks, tasks
from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError, InputError, NotCoveredError, ResourceError
from widelimit._support.parallel import Runner
from widelimit._support.results import Result
from widelimit._torch.running import calls
from widelimit._torch.running.calls import Inputs, Module, Tensor, within_memory
from widelimit._torch.running.draws import measure_draws, stacked
from widelimit._torch.running.global_state import (
    borrowed,
    device_generator,
    import_torch,
    python_generators,
    seed_generators,
)
from widelimit._torch.running.signature import Output, Signature, checked_output, read_arguments
from widelimit._torch.running.tangent import sampled_tangent_kernels

if TYPE_CHECKING:
    import torch

    from widelimit._torch.reading.family import Family

_TRIES = 16  # A few weights of a discrete law can be equal by chance, but not this often.
_TYPES = ("float64", "float32", "float16", "bfloat16")
_OPTIONS = ("output", "multiple_of", "device", "dtype")
_TAKES_IDS = "A module that takes token ids or masks cannot be converted."
# The sentences of a conversion's refusal that are meant for a caller of from_torch.
_ADVICE_ON_MODULES = re.compile(r" [A-Z][^.]*(as a TorchModel|as example=)\.")


@dataclasses.dataclass(frozen=True, repr=False)
class TorchModel(Result):
    """A family of PyTorch modules, one for each width, and its member of one width.

    Functions that sample take any such model. Where its modules convert, as with `from_torch`, the
    kernels and predictions take it too, and use the limit of ``make(width)`` as the width grows.

    `x` is in the module's own layout. It may be one array, a tuple of positional arguments or a
    mapping of keywords. The first array counts the inputs, and arguments that have no row for each
    input, such as flags or a causal mask, are passed as they are.

    Modules run in the mode that `make` leaves them in, with all of `x` as one batch. Further axes
    of the output are flattened. Arithmetic in float64 is checked against one module in its own
    precision.

    The global generators of PyTorch, NumPy and Python are seeded for each draw, and put back
    afterwards, so other threads should not use them meanwhile. On Linux, `workers` forked processes
    share the draws, and what `make` changes there stays there. Elsewhere, for more cores, pass an
    `executor` of processes.

    Parameters
    ----------
    make
        ``make(width)`` returns a freshly initialised `nn.Module`, always of one architecture. It
        must not set a seed. A subclass of `nn.Module` that takes the width will do.
    width
        What `make` is called with.
    output
        Picks a tensor from what the module returns: a key, an attribute's name, an index, or a
        function. By default it is the "logits", or else the first tensor.
    multiple_of
        `make` takes only the multiples of this, such as the number of attention heads.
    device, dtype
        Where the modules run, and in which type: by default on the CPU, in float64. Results are
        NumPy arrays of float64 in any case. Both are kept by name.
    """

    make: Callable[[int], Any]
    _: dataclasses.KW_ONLY
    width: int
    output: Output = None
    multiple_of: int | None = None
    device: "str | torch.device | None" = None
    dtype: "str | torch.dtype | None" = None
    # A `Signature` without its output, in plain values so that pickles name no private class.
    _arguments: tuple[Any, ...] = dataclasses.field(default=(), compare=False)

    def __post_init__(self) -> None:
        if not callable(self.make) or hasattr(type(self.make), "state_dict"):
            raise InputError(
                "make must be a function of the width that returns a new module, such as "
                f"lambda width: nn.Linear(3, width); got a {type(self.make).__name__}."
            )
        vars(self)["width"] = checks.integer(self.width, "width", maximum=MAX_WIDTH)
        checked_output(self.output)
        if self.multiple_of is not None:
            step = vars(self)["multiple_of"] = checks.integer(self.multiple_of, "multiple_of")
            if self.width % step:
                raise InputError(
                    f"width must be a multiple of {step:,}, such as "
                    f"{self.width + -self.width % step:,}; got {self.width:,}."
                )
        if self.dtype is not None:
            name = getattr(self.dtype, "__name__", str(self.dtype)).removeprefix("torch.")
            vars(self)["dtype"] = checks.one_of(name, "dtype", _TYPES)
        if self.device is not None:
            vars(self)["device"] = calls.checked_device(self.device, str(self.dtype or "float64"))

    def to_dict(self) -> dict[str, Any]:
        """The name of `make`, the width, and the options that are set."""
        options = {name: value for name in _OPTIONS if (value := getattr(self, name)) is not None}
        named = {name: _name(each) if callable(each) else each for name, each in options.items()}
        return {"type": "TorchModel", "make": _name(self.make), "width": self.width} | named

    def __repr__(self) -> str:
        _, (_, make), *settings = self.to_dict().items()
        shown = (
            f"{name}={value if callable(getattr(self, name)) else repr(value)}"
            for name, value in settings
        )
        return f"TorchModel({make}, {', '.join(shown)})"

    @property
    def _signature(self) -> Signature:
        return Signature(self.output, *self._arguments)

    @property
    def _is_plain(self) -> bool:
        """Whether the module takes one tensor, and no `output` is chosen."""
        return not self._arguments and self.output is None

    def _on(self, x: Any) -> tuple[Self, Inputs]:
        """The model bound to the arguments in `x`, and their rows as one array."""
        if self._arguments and self._signature.has_packed(x):
            return self, calls.checked_inputs(x)
        signature, rows = read_arguments(x, self.output, self._copy)
        arguments = () if signature.shared is None else signature[1:]
        return dataclasses.replace(self, _arguments=arguments), rows

    def _rows(self, x_test: Any, name: str = "x_test") -> Inputs:
        """More inputs, packed as `_on` packed the first."""
        return self._signature.pack(x_test, name)

    def _family(self, x: Any) -> "Family":
        """The networks that it draws. A `NotCoveredError` says why there is no such description.

        Without `x`, it takes the simplest inputs that run. Nothing is kept, since `make` may close
        over a state that changes.
        """
        model, x = (self, None) if x is None else self._on(x)
        if not model._is_plain:
            raise NotCoveredError("Only a module from one tensor to one tensor can be converted.")
        if x is not None and x.ndim == 1:
            raise NotCoveredError("Only inputs with an axis of features can be converted.")
        with borrowed(one_thread=True), within_memory():
            # These import PyTorch.
            from widelimit._torch.reading.family import describe
            from widelimit._torch.reading.inputs import runnable_shapes
            from widelimit._torch.reading.replica import Replica

            try:
                shape = next(runnable_shapes(Replica(self._made()))) if x is None else x.shape[1:]
                return describe(self._made, self.width, self.multiple_of or 1, shape)
            except InputError as reason:
                if x is not None and calls.takes_ids(lambda: self._copy(Signature()), x.shape):
                    raise NotCoveredError(_TAKES_IDS) from reason
                raise NotCoveredError(_ADVICE_ON_MODULES.sub("", str(reason))) from reason

    def _limit_network(self, x: Any) -> tuple[Network, Callable[[Array], Array]]:
        """For `_limit/families.py`, which cannot import this class."""
        try:
            family = self._family(x)
        except NotCoveredError as refusal:
            # The fault may lie with x or with make, and then sampling would fail too.
            with contextlib.suppress(ResourceError, FloatRangeError):
                if x is not None:
                    CheckedModel(self, x)
            raise NotCoveredError(
                f"The limit of {self!r} has no exact kernel here. {refusal} "
                "estimate_nngp(model, x) estimates the limit's kernel by sampling."
            ) from refusal
        if family.exponent:
            logging.getLogger("widelimit").warning(
                "The outputs of %r %s as width^%g, so its kernel is the leading term at this "
                "width, which goes as width^%g.",
                *(self, "grow" if family.exponent > 0 else "vanish"),
                *(family.exponent, 2 * family.exponent),
            )
        return family.limit(self.width), family.inputs

    def _copy(self, signature: Signature) -> Module:
        """One to try out before the checks, when `make` might still return the user's own."""
        with within_memory():
            module = self._made()
            if self.dtype in (None, "float64") and not calls.is_lazy(module):
                return calls.float64_copy(module, signature)
            require_separate(module, self._made())
            return _widened(dataclasses.replace(self, _arguments=signature[1:]), module=module)

    def _made(self, width: int | None = None) -> Module:
        torch, width = import_torch(), width or self.width
        device = torch.device(self.device or "cpu")
        with calls.explained(f"{_name(self.make)}({width})"), device_generator(device):
            module = self.make(width)
        if not isinstance(module, torch.nn.Module):
            raise InputError(
                f"make must return a torch.nn.Module; got a {type(module).__name__}. A widelimit "
                "network needs no TorchModel."
            )
        return module


class CheckedModel:
    """A `model` that has been checked on the inputs `x`, which it holds in the type that they need.

    `build` draws its modules in float64. They keep no gradients unless their forward pass needs
    them, whereas those of `build_trainable` always do. If the model has a `dtype`, all builds
    have that type, even `build_in_float32`.
    """

    def __init__(self, model: TorchModel, x: Any) -> None:
        model, x = model._on(x)
        with borrowed(one_thread=True) as torch, within_memory():
            from widelimit._torch.running.fidelity import require_faithful_copy  # Imports PyTorch.

            modules, states = [], []
            for seed in range(2):
                seed_generators(seed)
                modules.append(model._made())
                states.append(torch.get_rng_state())
            require_separate(*modules)
            module, before = _widened(model, module=modules.pop(0)), python_generators()
            self.x, self._few = calls.trial_inputs(module, x)
            self._may_branch = python_generators() != before  # `Precision` cannot see that happen.
            if model.dtype in (None, "float64"):
                require_faithful_copy(modules.pop(), self._few, model._signature)
            if torch.equal(*states) or not _weights_vary(model, self._few):
                raise InputError(
                    "make returned the same weights twice. It must draw new ones in each call: "
                    "remove any manual_seed or loading of weights, and pass rng= when you sample."
                )
            module.with_gradients = calls.needs_gradients(module, self._few)
            self._adopt(model, module)

    def at_width(self, width: int) -> Self:
        """The checks are not repeated, except that one module is built and run on a few rows."""
        if width == self.model.width:
            return self
        model, other = dataclasses.replace(self.model, width=width), copy.copy(self)
        vars(other).pop("build", None)
        with borrowed(one_thread=True), within_memory():
            seed_generators(0)
            other._adopt(model, _widened(model, self._trial.with_gradients))
        return other

    def _adopt(self, model: TorchModel, trial: Module) -> None:
        self.model, self._trial = model, trial
        self.outputs = calls.run(trial, self._few).shape[1]
        self.build_trainable = functools.partial(_widened, model)
        self.build_with_rules = functools.partial(_widened, model, trial.with_gradients)
        self.build_in_float32 = functools.partial(self.build_with_rules, single=True)

    @functools.cached_property
    def build(self) -> Callable[[], Module]:
        """Most modules compute the same on `x` without the rules of `Precision`, and sooner."""
        if not (with_rules := self._trial.precision.is_needed or self._may_branch):
            with borrowed(one_thread=True):
                before = python_generators()
                calls.run(self._trial, self.x)  # All the rows may take another branch than a few.
                with_rules = self._trial.precision.is_needed or python_generators() != before
        return functools.partial(self.build_with_rules, with_rules)

    @contextlib.contextmanager
    def example(self) -> Iterator[Module]:
        """One module to inspect, from a fixed seed."""
        with borrowed(one_thread=True):
            seed_generators(0)
            yield calls.materialised(self.build_with_rules, self.x)

    def sample_outputs(self, draws: int, stream: np.random.SeedSequence, runner: Runner) -> Array:
        with self.example() as module:
            shape = calls.outputs_of(module, self.x).shape
        tasks.require_room_for_sample(draws, *shape)
        outputs = measure_draws(self.build, calls.outputs_of, self.x, draws, stream, runner)
        return stacked(outputs, draws, shape)

    def sample_tangents(self, draws: int, stream: np.random.SeedSequence, runner: Runner) -> Array:
        return sampled_tangent_kernels(self.build_trainable, self.x, draws, stream, runner)


def require_separate(*modules: Module) -> None:
    """This comes before any change to two modules, in case they are the user's own."""
    first, second = ({id(module), *map(id, module.parameters())} for module in modules)
    if first & second:
        raise InputError(
            "make returned the same module or the same parameters twice. Build every layer "
            "inside it, so that each call draws new weights."
        )


def _widened(
    model: TorchModel,
    with_gradients: bool = True,
    with_rules: bool = True,
    single: bool = False,
    module: "Module | None" = None,
) -> Module:
    """A new module of `model`, or this one, ready to run."""
    torch = import_torch()
    from widelimit._torch.running.copies import WidenedModule  # It imports PyTorch.

    module = model._made() if module is None else module
    device = torch.device(model.device or "cpu")
    dtype = getattr(torch, str(model.dtype or ("float32" if single else "float64")))
    with calls.explained("Converting the module's parameters"):
        return WidenedModule(module, model._signature, device, dtype, with_gradients, with_rules)


def _weights_vary(model: TorchModel, x: Inputs) -> bool:
    torch = import_torch()

    def weights(seed: int) -> list[Tensor]:
        """The parameters and buffers, or the stored entries of those that are sparse."""
        seed_generators(seed)
        module = calls.materialised(functools.partial(_widened, model), x)
        tensors = [each.detach() for each in (*module.parameters(), *module.buffers())]
        return [
            t if t.layout == torch.strided else t.to_sparse_coo().coalesce().values()
            for t in tensors
        ]

    first = weights(0)
    return any(not all(map(torch.equal, first, weights(seed))) for seed in range(1, _TRIES))


def _name(make: Any) -> str:
    if isinstance(make, functools.partial):
        return f"partial({_name(make.func)})"
    return getattr(make, "__name__", type(make).__name__)
