"""Networks that are known only by sampling their PyTorch modules."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from widelimit._networks.affine import MAX_WIDTH
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit._support.memory import require_memory
from widelimit._support.parallel import Runner
from widelimit._support.tasks import require_room_for_kernels, symmetric
from widelimit._torch.running import calls, readout
from widelimit._torch.running.draws import measure_draws, stacked
from widelimit._torch.running.global_state import borrowed, import_torch, seed_generators
from widelimit._torch.running.sampled_model import SampledModel
from widelimit._torch.running.tangent import sampled_tangent_kernels

_TRIES = 16  # A few weights of a discrete law can be equal by chance, but not this often.


@dataclasses.dataclass(frozen=True, repr=False)
class TorchModel(SampledModel):
    """A network that is known only by sampling.

    `marginal_distance`, `trained_distance`, `report`, `sample` and `sample_kernels` take it, and
    so do `required_width` and `sweep` for outputs and differences. At initialisation, its distance
    is that from the Gaussian of the model's own mean and variance. That is not the distance from
    the limit, which can be far larger. `from_torch` gives a network that has a limit.

    It suits modules with no known limit, such as those with BatchNorm in training mode, max
    pooling or softmax attention. They run in the mode that `make` leaves them in, with all of `x`
    as one batch in their own layout. Further axes of the output are flattened. The arithmetic is
    done in float64, and is checked against one module in its own precision.

    The global generators of PyTorch, NumPy and Python are seeded for each draw, and put back
    afterwards. So one process draws one module at a time, and other threads should not use them
    meanwhile. For more cores, pass an `executor` of processes.

    Parameters
    ----------
    make
        ``make(width)`` returns a freshly initialised `nn.Module`. It must not set a seed. A
        subclass of `nn.Module` that takes the width will do.
    width
        What `make` is called with.
    """

    make: Callable[[int], Any]
    width: int = dataclasses.field(kw_only=True)

    def __post_init__(self) -> None:
        if not callable(self.make) or hasattr(type(self.make), "state_dict"):
            raise InputError(
                "make must be a function of the width that returns a new module, such as "
                f"lambda width: nn.Linear(3, width); got a {type(self.make).__name__}."
            )
        vars(self)["width"] = checks.integer(self.width, "width", maximum=MAX_WIDTH)

    def to_dict(self) -> dict[str, Any]:
        """The name of `make`, and the width."""
        return {"type": "TorchModel", "make": _name(self.make), "width": self.width}

    def __repr__(self) -> str:
        return f"TorchModel({_name(self.make)}, width={self.width})"

    def _outputs(self, x: Any, draws: int, stream: np.random.SeedSequence, runner: Runner) -> Array:
        with self._trial(x) as (module, x):
            rows, outputs = calls.outputs_of(module, x).shape
        require_memory(
            8.0 * draws * rows * outputs,
            f"A sample of {draws:,} draws × {rows:,} inputs × {outputs:,} outputs",
            "Ask for fewer draws, inputs or outputs.",
        )
        found = measure_draws(self._more_like(module), calls.outputs_of, x, draws, stream, runner)
        return stacked(found, draws, (rows, outputs))

    def _covariances(
        self, x: Any, draws: int, stream: np.random.SeedSequence, runner: Runner
    ) -> Array:
        with self._trial(x) as (module, x):
            require_room_for_kernels(draws, len(x))
            read = functools.partial(readout.read, readout.find_readout(module, x))
        kernels, squares = np.empty((draws, len(x), len(x))), np.empty((2, draws))
        with np.errstate(all="ignore"):
            for draw, found in enumerate(
                measure_draws(self._more_like(module), read, x, draws, stream, runner)
            ):
                kernels[draw] = symmetric(found.products)
                squares[:, draw] = found.weight_square, found.bias_square
            # One draw's mean square would add noise of its own to the spread of the kernels.
            kernels *= squares[0].mean()
            kernels += squares[1].mean()
        calls.require_finite(kernels, "kernels")
        return kernels

    def _tangent_kernels(
        self, x: Any, draws: int, stream: np.random.SeedSequence, runner: Runner
    ) -> Array:
        with self._trial(x) as (_, x):
            pass
        return sampled_tangent_kernels(self._module, x, draws, stream, runner)

    def _made(self) -> Any:
        with calls.explained(f"{_name(self.make)}({self.width})"):
            module = self.make(self.width)
        if not isinstance(module, import_torch().nn.Module):
            raise InputError(
                f"make must return a torch.nn.Module; got a {type(module).__name__}. A widelimit "
                "network needs no TorchModel."
            )
        return module

    def _module(self, with_gradients: bool = True) -> Any:
        """A new one in float64, from the global generators. Call it within `borrowed`."""
        from widelimit._torch.running.copies import WidenedModule  # It imports PyTorch.

        return WidenedModule(self._made(), with_gradients)

    def _more_like(self, trial: Any) -> Callable[[], Any]:
        """What builds modules like that of `_trial`, for work that needs no backward pass."""
        return functools.partial(self._module, trial.with_gradients)

    @contextlib.contextmanager
    def _trial(self, x: Any) -> Iterator[tuple[Any, NDArray[Any]]]:
        """Checks `make` and `x`. Yields a module to inspect, and `x` in the type that it takes.

        That module runs without gradients, unless its forward pass needs them.
        """
        x = calls.checked_inputs(x)
        with borrowed(one_thread=True) as torch, within_memory():
            from widelimit._torch.running.copies import WidenedModule
            from widelimit._torch.running.fidelity import require_faithful_copy

            modules, states = [], []
            for seed in range(2):
                seed_generators(seed)
                modules.append(self._made())
                states.append(torch.get_rng_state())
            # This comes before any change to them, in case they are the user's own.
            first, second = ({id(module), *map(id, module.parameters())} for module in modules)
            if first & second:
                raise InputError(
                    "make returned the same module, or the same parameters, twice. Build every "
                    "layer inside it, so that each call draws new weights."
                )
            module = WidenedModule(modules.pop(0))
            x = calls.in_accepted_type(module, x)
            require_faithful_copy(modules.pop(), x)
            if torch.equal(*states) or not self._weights_vary(x):
                raise InputError(
                    "make returned the same weights twice. It must draw new ones in each call: "
                    "remove any manual_seed or loading of weights, and pass rng= when you sample."
                )
            module.with_gradients = calls.needs_gradients(module, x)
            yield module, x

    def _weights_vary(self, x: NDArray[Any]) -> bool:
        torch, first = import_torch(), None
        for seed in range(_TRIES):
            seed_generators(seed)
            module = self._module()
            if calls.is_lazy(module):
                calls.outputs_of(module, x)
            weights = _values(module)
            first = weights if first is None else first
            if not all(map(torch.equal, first, weights)):
                return True
        return False


def _values(module: Any) -> list[Any]:
    """Its parameters and buffers, or the stored entries of those that are sparse."""
    strided, tensors = import_torch().strided, [*module.parameters(), *module.buffers()]
    return [
        each if each.layout == strided else each.detach().to_sparse_coo().coalesce().values()
        for each in tensors
    ]


@contextlib.contextmanager
def within_memory() -> Iterator[None]:
    """A parameter is registered before its values are written, so a huge one can be refused."""
    nn = import_torch().nn

    def check(module: Any, name: str, parameter: Any) -> None:
        if parameter is not None and not nn.parameter.is_lazy(parameter):
            what = f"Drawing the {name} of a {type(module).__name__}"
            require_memory(16.0 * parameter.numel(), what, "Lower the width.")

    with nn.modules.module.register_module_parameter_registration_hook(check):
        yield


def _name(make: Any) -> str:
    if isinstance(make, functools.partial):
        return f"partial({_name(make.func)})"
    return getattr(make, "__name__", type(make).__name__)
