"""Networks that are known only by sampling their PyTorch modules."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widelimit._networks.affine import MAX_WIDTH
from widelimit._support import checks, tasks
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit._support.memory import require_memory
from widelimit._support.parallel import Runner
from widelimit._support.results import Result
from widelimit._torch.running import calls, readout
from widelimit._torch.running.calls import Inputs, Module, Tensor
from widelimit._torch.running.draws import measure_draws, stacked
from widelimit._torch.running.global_state import (
    borrowed,
    import_torch,
    python_generators,
    seed_generators,
)
from widelimit._torch.running.tangent import sampled_tangent_kernels

_TRIES = 16  # A few weights of a discrete law can be equal by chance, but not this often.


@dataclasses.dataclass(frozen=True, repr=False)
class TorchModel(Result):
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
        ``make(width)`` returns a freshly initialised `nn.Module`, always of one architecture. It
        must not set a seed. A subclass of `nn.Module` that takes the width will do.
    width
        What `make` is called with.
    """

    make: Callable[[int], Any]
    width: int = dataclasses.field(kw_only=True)
    _has_no_limit = True  # For `check_network`, which cannot import this class.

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

    def _made(self) -> Module:
        with calls.explained(f"{_name(self.make)}({self.width})"):
            module = self.make(self.width)
        if not isinstance(module, import_torch().nn.Module):
            raise InputError(
                f"make must return a torch.nn.Module; got a {type(module).__name__}. A widelimit "
                "network needs no TorchModel."
            )
        return module


class CheckedModel:
    """A model that has been checked on the inputs `x`, which it holds in the type that they need.

    `build` draws its modules in float64. They keep no gradients unless their forward pass needs
    them, whereas those of `build_trainable` always do.
    """

    def __init__(self, model: TorchModel, x: ArrayLike) -> None:
        x = calls.checked_inputs(x)
        with borrowed(one_thread=True) as torch, within_memory():
            # These import PyTorch.
            from widelimit._torch.running.copies import WidenedModule
            from widelimit._torch.running.fidelity import require_faithful_copy

            modules, states = [], []
            for seed in range(2):
                seed_generators(seed)
                modules.append(model._made())
                states.append(torch.get_rng_state())
            # This comes before any change to them, in case they are the user's own.
            first, second = ({id(module), *map(id, module.parameters())} for module in modules)
            if first & second:
                raise InputError(
                    "make returned the same module, or the same parameters, twice. Build every "
                    "layer inside it, so that each call draws new weights."
                )
            module, before = WidenedModule(modules.pop(0)), python_generators()
            self.x, few = calls.trial_inputs(module, x)
            may_branch = python_generators() != before  # `Precision` cannot see that happen.
            require_faithful_copy(modules.pop(), few)
            if torch.equal(*states) or not _weights_vary(model, few):
                raise InputError(
                    "make returned the same weights twice. It must draw new ones in each call: "
                    "remove any manual_seed or loading of weights, and pass rng= when you sample."
                )
            module.with_gradients = calls.needs_gradients(module, few)
            self.outputs = calls.run(module, few).shape[1]
        self._trial, self._may_branch = module, may_branch
        self.build_trainable = functools.partial(_widened, model)
        self.build_with_rules = functools.partial(_widened, model, module.with_gradients)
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

    def sample_covariances(
        self, draws: int, stream: np.random.SeedSequence, runner: Runner
    ) -> Array:
        tasks.require_room_for_kernels(draws, len(self.x))
        with self.example() as module:
            read = functools.partial(readout.covariance_terms, readout.find_readout(module, self.x))
        kernels, squares = np.empty((draws, len(self.x), len(self.x))), np.empty((2, draws))
        terms = measure_draws(self.build, read, self.x, draws, stream, runner)
        with np.errstate(all="ignore"):
            for draw, (products, *mean_squares) in enumerate(terms):
                kernels[draw], squares[:, draw] = tasks.symmetric(products), mean_squares
            # One draw's mean square would add noise of its own to the spread of the kernels.
            kernels *= squares[0].mean()
            kernels += squares[1].mean()
        calls.require_finite(kernels, "kernels")
        return kernels

    def sample_tangents(self, draws: int, stream: np.random.SeedSequence, runner: Runner) -> Array:
        return sampled_tangent_kernels(self.build_trainable, self.x, draws, stream, runner)


def _widened(
    model: TorchModel, with_gradients: bool = True, with_rules: bool = True, single: bool = False
) -> Module:
    from widelimit._torch.running.copies import WidenedModule  # It imports PyTorch.

    return WidenedModule(model._made(), with_gradients, with_rules, single)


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
