"""The door: a network, a family of modules or one module is surveyed, and then judged."""

import dataclasses
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

from widelimit._finite.health.limit import survey_limit
from widelimit._finite.health.results import InitializationCheck, LayerHealth
from widelimit._finite.health.verdict import Survey, judge
from widelimit._finite.subject import Subject, subject_of
from widelimit._networks import Network
from widelimit._support.errors import InputError
from widelimit._support.parallel import Runner
from widelimit._support.streams import Seed, root_stream, whole_seed
from widelimit._torch import TorchModel
from widelimit._torch.running import calls
from widelimit._torch.running.calls import Inputs, Module
from widelimit._torch.running.global_state import borrowed, seed_generators
from widelimit._torch.running.signature import Output, checked_output, read_arguments

_MODULES = 3  # The median of so many sets an unlucky one aside.


def check_initialization(
    module: "Module | TorchModel | Network", x: Any, *, output: Output = None, rng: Seed = None
) -> InitializationCheck:
    """Whether signals and gradients survive a model's depth, and if not, what to change.

    It looks for activations or gradients that explode or vanish, a signal that dies although the
    activations keep their size, dead ReLUs, saturated tanh or sigmoid units, overflow or NaN, units
    that are all equal, and weights that cannot get a gradient. A trend is a problem if it changes a
    size by more than a factor of 100, or in a very deep model by a power of the depth. No single
    layer makes a trend.

    Parameters
    ----------
    module
        An ``nn.Module``. A float64 copy of it runs in its own mode, on up to 16 different inputs,
        so the module and the global random state stay as they were. Of a `TorchModel` it takes the
        median of three modules. An `MLP` or a `layers.Sequential` is judged in its limit, which
        needs no PyTorch, and does not see what goes wrong only in narrow layers.
    x
        Inputs as for a `TorchModel`: an array, a tuple of arguments or a mapping of keywords. A
        network takes them as `nngp` does.
    output
        Picks a tensor from what the module returns, as for a `TorchModel`.
    rng
        A seed or a NumPy generator, for new modules, dropout and the direction of the gradient.
    """
    seed, output = whole_seed(rng), checked_output(output)
    if isinstance(module, TorchModel) and output is not None:
        module = dataclasses.replace(module, output=output)
    elif isinstance(module, Network) and output is not None:
        raise InputError("output picks from what a PyTorch module returns. Leave it out.")
    if isinstance(module, TorchModel | Network):
        return health_of(subject_of(module, x, Runner(1, None, False)), seed)
    if not any(kind.__module__.startswith("torch.nn") for kind in type(module).__mro__):
        raise InputError(
            "module must be a torch.nn.Module, a TorchModel, an MLP or a layers.Sequential, and "
            f"come before the inputs; got a {type(module).__name__}."
        )
    calls.require_made(module)
    signature, rows = read_arguments(x, output, lambda each: calls.float64_copy(module, each))
    return _check_modules(lambda: calls.float64_copy(module, signature), rows, 1, seed)


def health_of(subject: Subject, seed: int) -> InitializationCheck:
    if network := subject.network:
        with np.errstate(all="ignore"):  # Overflow is a finding.
            survey = survey_limit(network.graph, network.x)
        return judge(survey, "By mean-field theory, at infinite width")
    return _check_modules(lambda: _drawn(subject.net, subject.x), subject.x, _MODULES, seed)


def _drawn(model: TorchModel, x: Inputs) -> Module:
    """Not by a `CheckedModel`, which refuses overflow."""
    return calls.materialised(lambda: model._copy(model._signature), x)


def _check_modules(
    copy: Callable[[], Module], x: Inputs, count: int, seed: int
) -> InitializationCheck:
    surveys = []
    with borrowed(one_thread=True):
        from widelimit._finite.health.modules import survey_module  # It imports PyTorch.

        for for_weights, for_passes in root_stream(seed).generate_state(2 * count).reshape(-1, 2):
            seed_generators(int(for_weights))
            surveys.append(survey_module(copy(), x, int(for_passes)))
    source = "One module" if count == 1 else f"The median of {count} modules"
    return judge(_median(surveys), source)


def _median(surveys: list[Survey]) -> Survey:
    """The first survey, with the median of all in each of its numbers."""
    tables = [{layer.name: vars(layer) for layer in each.layers} for each in surveys]

    def median(name: str, field: str) -> Any:
        values = [value for t in tables if name in t and (value := t[name][field]) is not None]
        return statistics.median_high(values) if values else None

    layers = [
        LayerHealth(**{field: median(name, field) for field in row})
        for name, row in tables[0].items()
    ]
    return dataclasses.replace(surveys[0], layers=layers)
