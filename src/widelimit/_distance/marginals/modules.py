"""Measures a `TorchModel` against the Gaussian of its own mean and variance."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from widelimit._distance.marginals.contrasts import MOST_CONTRASTS, choose_contrasts
from widelimit._distance.marginals.histograms import (
    BATCHES,
    MOST_REPLICATES,
    Histograms,
    drawn_outputs,
)
from widelimit._distance.marginals.measurement import Measurement
from widelimit._limit.kernels import distinct_rows
from widelimit._support.budget import Budget, require_effort
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit._support.parallel import Runner
from widelimit._torch import TorchModel
from widelimit._torch.running import calls, readout
from widelimit._torch.running.calls import Inputs, Module
from widelimit._torch.running.draws import Outcome, measure_draws
from widelimit._torch.running.global_state import import_torch
from widelimit._torch.running.model import CheckedModel

BATCH_ROWS = 64  # A module runs on one batch of at most so many rows.
_BUDGET = Budget(nanoseconds=12e9, least=128, most=6000)
_ENOUGH_DRAWS = 1000  # A module that affords fewer runs in single precision.
_LAW_DRAWS = 128  # They tell the law of the last layer.
_PILOT_DRAWS = 16  # They give each contrast its scale.
_OUTPUTS = 2e6  # For the histograms, at effort 1.
_ROUNDINGS = 1000  # A contrast that varies by fewer roundings of its size counts as constant.
_OPERATION = 0.04  # Nanoseconds for a floating-point operation,
_VALUE = 4.0  # for a value that a submodule passes on,
_PARAMETER = 15.0  # for drawing a parameter,
_SUBMODULE = 8e4  # and for building a submodule.
_SINGLE_PRECISION_GAIN = 3.5


def measure_model(
    model: TorchModel,
    x: Inputs,
    of: str,
    effort: float,
    stream: np.random.SeedSequence,
    runner: Runner,
    may_round: bool = True,
) -> Measurement | None:
    """As `measure_network`. A costly module `may_round` to single precision."""
    generator = np.random.default_rng(stream.spawn(1)[0])
    checked = CheckedModel(model, x[np.sort(generator.permutation(len(x))[:BATCH_ROWS])])
    batch, (name, draws, single) = checked.x, _plan(checked, effort, may_round)
    rows = np.arange(len(batch))
    if of == "differences":
        rows = np.unique(distinct_rows(batch.astype(float))[1], return_index=True)[1]
    contrasts = choose_contrasts(of, batch.astype(float), rows, MOST_CONTRASTS, generator)
    if len(batch) < len(x):
        contrasts = contrasts.among(math.comb(len(x), contrasts.rows.shape[1]))

    def measure(read: Callable[..., Outcome], count: int) -> Iterator[Outcome]:
        build = checked.build_in_float32 if single else checked.build
        return measure_draws(build, read, batch, count, stream.spawn(1)[0], runner)

    layer = None
    if name:
        first_unit = functools.partial(readout.first_unit, name)
        layer = readout.readout_law(measure(first_unit, _LAW_DRAWS))
    read = functools.partial(_first_features, name if layer else None)
    pilot = np.array(list(measure(read, _PILOT_DRAWS)))
    scale = layer.weight_deviation if layer else 1.0
    bias = layer.bias_deviation if layer and of == "outputs" else 0.0  # It cancels in a difference.

    def features_of(values: Array) -> Array:
        chosen = values[..., contrasts.rows, :] * scale
        return chosen[..., 0, :] - chosen[..., 1, :] if contrasts.are_pairs else chosen[..., 0, :]

    means = features_of(pilot).mean(axis=0)
    centres = np.zeros_like(means) if layer else means  # Centred weights centre the output.
    units = np.hypot(_deviations(features_of(pilot) - centres), bias)
    sizes = _deviations(pilot[:, contrasts.rows[:, 0]]) * scale
    kept = units > _ROUNDINGS * np.finfo(np.float32 if single else float).eps * sizes
    if single and not kept.all():
        return measure_model(model, x, of, effort, stream, runner, may_round=False)
    contrasts, centres, units = contrasts.kept(kept), centres[kept], units[kept]
    if not kept.any():
        return None

    histograms, numbers = Histograms.empty(BATCHES, len(units)), np.arange(len(units))
    replicates = int(np.clip(effort * _OUTPUTS / draws / len(units), 1, MOST_REPLICATES))
    for draw, values in enumerate(measure(read, draws)):
        features, part = (features_of(values) - centres) / units[:, None], histograms.batch(draw)
        if layer:
            part.add_moments(numbers, features[..., None], layer.laws.weights)
            features = drawn_outputs(features, layer.laws, bias / units, replicates, generator)
        part.add_outputs(numbers, features)
    what = "the last layer's input" if layer else "the first output itself"
    precision = " in float32" if single else ""
    phrase = f"{what} in {draws:,} modules of width {model.width:,}{precision}, on {contrasts}"
    if len(batch) < len(x):
        phrase += f" from one random batch of {len(batch)}"
    if not layer:
        phrase += (
            " (no last Linear with independent weights of a known law was found, so a small "
            "distance is not resolved)"
        )
    return Measurement(
        histograms=histograms,
        contrasts=contrasts,
        width=model.width,
        laws=layer and layer.laws,
        bias=bias / units,
        depth=1,
        method=f"{phrase}, against the Gaussian of the model's own mean and variance",
        modules=draws,
        bias_deviation=bias,
        shape_error=2 * layer.bias_error * float(np.square(bias / units).mean()) if layer else 0.0,
    )


def affordable_draws(model: TorchModel, x: Inputs) -> int:
    """How many draws `measure_model` would take at effort 1, or 0 if that would overrun."""
    _, draws, _ = _plan(CheckedModel(model, x[:BATCH_ROWS]), effort=1.0, may_round=True)
    return draws if draws > _BUDGET.least else 0


def _deviations(features: Array) -> Array:
    """The root mean square length over draws, of features (draws, contrasts, terms)."""
    return np.hypot.reduce(features, axis=(0, 2), initial=0.0) / math.sqrt(len(features))


def _first_features(name: str | None, module: Module, x: Inputs) -> Array:
    """For each input what the first output's unit reads, or without a `name`, that output."""
    values = readout.features(name, module, x)[:, 0].double().numpy()
    return values if name else values[:, :1]


def _plan(model: CheckedModel, effort: float, may_round: bool) -> tuple[str | None, int, bool]:
    """The readout's name, the number of draws, and whether to run them in single precision."""
    with model.example() as module:
        name, single = readout.find_readout(module, model.x), False
        building, running = _nanoseconds(module, model.x)
        is_costly = running > building and _BUDGET.affordable(building + running) < _ENOUGH_DRAWS
        if may_round and is_costly:
            with contextlib.suppress(InputError):  # It may hold a part that works in float64 only.
                _first_features(name, model.build_in_float32(), model.x)
                single, running = True, running / _SINGLE_PRECISION_GAIN
    remedy = "Use fewer or smaller inputs or a lower width"
    require_effort(_BUDGET.least_effort(building + running), effort, "This module", remedy)
    return name, _BUDGET.draws(building + running, effort), single


def _nanoseconds(module: Module, x: Inputs) -> tuple[float, float]:
    """The rough costs of building the module and of running it, counted and not timed."""
    torch, values = import_torch(), []

    def count(part: Module, arguments: Any, output: Any) -> None:
        values.append(output.numel() if isinstance(output, torch.Tensor) else 0)

    parts = [p for p in module.module.modules() if not isinstance(p, torch.jit.ScriptModule)]
    with contextlib.ExitStack() as hooks:
        for part in parts:
            hooks.enter_context(part.register_forward_hook(count))
        calls.run(module, x)
    building = _SUBMODULE * len(parts) + _PARAMETER * sum(p.numel() for p in module.parameters())
    return building, _OPERATION * calls.operations(module, x) + _VALUE * sum(values)
