"""Lets pickles outlive the package's layout. Programs need not import it.

A pickle of ours names this module, and gives each class by its own name alone. So a class may move,
but keeps its name. Its fields are stored too: a new one needs a default on the class, and any other
change a migration in ``__setstate__``.
"""

import contextlib
import copyreg
import functools
import importlib
import sys
import types
from pathlib import Path
from typing import Any, TypeVar

import widelimit

Class = TypeVar("Class", bound=type)

# The stored classes that are neither public nor layers. A prefix tells two of one name apart.
_HOMES = {
    "_distance.sweeps.public": "Curve SweepPoint",
    "_distance.sweeps.slopes": "Slope",
    "_distance.transfer.results": "BestRate TrainingRun",
    "_finite.conditioning.chain": "Sampler",
    "_finite.conditioning.first_order": "FirstOrder",
    "_finite.conditioning.hidden": "HiddenLayers",
    "_finite.conditioning.hmc": "Chains",
    "_finite.conditioning.importance": "ImportanceSample",
    "_finite.conditioning.likelihood": "Likelihood",
    "_finite.conditioning.mixtures": "Batch",
    "_finite.conditioning.results": "Diagnostics Evidence",
    "_finite.expansion.quadrature": "Expansion",
    "_finite.expansion.fluctuations": "HiddenLayer KernelMap",
    "_finite.health.results": "LayerHealth",
    "_limit.inference.calibration": "HeldOut Link",
    "_limit.inference.learners": "Classifier GroupedRegressor Regressor",
    "_limit.inference.sparse": "SparseSystem",
    "_limit.inference.system": "System",
    "_limit.inference.training": "Anchors Rows TrainingSet",
    "_limit.kernels.public": "LayerKernels",
    "_networks.activations.closed_forms": "Cos Erf Exp Gaussian Gelu Rbf Sin",
    "_networks.activations.custom": "Custom",
    "_networks.activations.derived": "HomogeneousWithSlope IntegratedWithSlope",
    "_networks.activations.homogeneous": "Abs activation.Identity LeakyRelu Relu Sign",
    "_networks.activations.integrated": "Elu Hardtanh Sigmoid Silu Softplus Tanh",
    "_networks.activations.unlisted": (
        "ExpNormalized Gabor GivenMoments HermiteSeries Polynomial RectifiedMonomial TwoSlopes"
    ),
    "_networks.affine": "Laws",
    "_networks.base": "InputSize Shell from_outline",
    "_networks.graph.graph": "Graph Node",
    "_networks.operation": "Fixed",
    "_networks.variances": "MeasuredVariance",
    "_studies.report.findings": "Answer Illustrations Inputs LayerEffect LayerEffects Limit",
    "_studies.report.targets": "Subset",
    "_studies.scaling.recipe": "Multiplier Recipe Training _Scaling",
    "_support.errors": "MissingExtraError",
    "_support.parallel": "Runner",
    "_torch.reading.activations": "TorchDerivative TorchFunction",
    "_torch.writing": "FiniteLayer FiniteNetwork",
    "compat._attention": "_Attention _Decay _Embedding",
    "compat._blocks": "AffineLeaf FanIn FanOut Leaf Parallel Repeat Serial TanhGelu",
    "compat._functions": "ApplyFn InitFn KernelFn",
    "compat._kernel": "Kernel _record",
    "compat._left_out": "LeftOutError LeftOutNameError",
    "compat._monte_carlo": "MonteCarloKernelFn",
    "sklearn._estimators": "NetworkClassifier NetworkRegressor",
    "sklearn._kernel": "NetworkKernel",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}
_PREFIXED = {
    (f"widelimit.{_HOME_OF[each]}", each.split(".")[1]): each for each in _HOME_OF if "." in each
}

# Pickles of versions 1 to 3 name the private modules of their day. These are the ones that have
# since moved, by package, and the classes in them that now have another name.
_MOVED = {
    "_activations": "closed_forms custom homogeneous integrated unlisted",
    "_bounds": "sup_norm theorem",
    "_conditioning": (
        "chain estimates first_order hidden hmc importance likelihood mixtures posterior results"
    ),
    "_corrections": "expansion public",
    "_distance": "empirical fluctuations true_distance",
    "_graph": "graph",
    "_inference": (
        "calibration flow gaussian_process learners prediction sparse_system system training tuning"
    ),
    "_kernels": "propagation public",
    "_marginals": "public",
    "_networks": "input_size",
    "_planning": "width",
    "_studies": "after_data answers layer_effects reports slopes sweeps",
    "_torch": "activations export_module model",
    "_training": "results",
    "compat": "_combinators _layers _nonlinearities _training",
}
_RENAMED = {
    "_activations.homogeneous.Identity": "activation.Identity",
    "_activations.unlisted.TanhGelu": "TanhGelu",  # Now the layer; its field is unused.
    "compat._layers._Affine": "AffineLeaf",
    "compat._layers._Aggregate": "Leaf",
    "compat._layers._Dropout": "Leaf",
    "compat._nonlinearities._Approximated": "TanhGelu",
}


def find(name: str) -> Any:
    """The class or function that pickles know by `name`."""
    if name in dir(widelimit):
        return getattr(widelimit, name)
    home = _HOME_OF.get(name, "_networks.layers")
    return getattr(importlib.import_module(f"widelimit.{home}"), name.rpartition(".")[2])


def restore(name: str, *arguments: Any) -> Any:
    """What a function returns, or an instance of a class, whose fields pickle then fills in."""
    found = find(name)
    return found.__new__(found, *arguments) if isinstance(found, type) else found(*arguments)


def stored_by_name(kind: Class) -> Class:
    """Marks a class that users' pickles may hold, and its subclasses, unless a user wrote them."""
    kind.__reduce_ex__ = _reduce  # type: ignore[assignment,method-assign]
    return kind


def _reduce(instance: object, protocol: int) -> Any:
    usual: Any = object.__reduce_ex__(instance, max(protocol, 2))
    build, arguments, *state = usual
    if build is copyreg.__newobj__:  # type: ignore[attr-defined]
        build, *arguments = arguments
    if not (name := _stored_name(build)):
        return usual
    return restore, (str(name), *(_stored_name(each) or each for each in arguments)), *state


def _stored_name(value: object) -> "_Name | None":
    """None unless `value` is one of our stored classes or functions."""
    if isinstance(value, type | types.FunctionType):
        name = _PREFIXED.get((value.__module__, value.__name__), value.__name__)
        with contextlib.suppress(AttributeError):
            return _Name(name) if find(name) is value else None
    return None


class _Name(str):
    """Stands for a class that is itself a value, and unpickles as that class."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return find, (str(self),)


def _find_moved(module: str, name: str) -> Any:
    if name.startswith("__"):  # Tools that inspect every module must not load the package.
        raise AttributeError(name)
    if module.startswith("compat.") and not name.startswith("_"):  # Its Relu is not our own.
        home = "predict" if module == "compat._training" else "stax"
        return getattr(importlib.import_module(f"widelimit.compat.{home}"), name)
    return find(_RENAMED.get(f"{module}.{name}", name))


def _serve_moved_modules() -> None:
    """Pickle imports a module and then asks it for a class, so each gets a stand-in."""
    for package, modules in _MOVED.items():
        names = [f"{package}.{each}" for each in modules.split()]
        if not (Path(__file__).parent / package / "__init__.py").exists():
            names.append(package)
        for name in names:
            stand_in = sys.modules[f"widelimit.{name}"] = types.ModuleType(f"widelimit.{name}")
            vars(stand_in)["__getattr__"] = functools.partial(_find_moved, name)
