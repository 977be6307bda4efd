"""Measures a `TorchModel` against the Gaussian of its own mean and variance."""

import functools
import math
from typing import Any

import numpy as np

from widelimit._distance.marginals.items import MOST_ITEMS, choose_items
from widelimit._distance.marginals.measurement import Measurement
from widelimit._distance.marginals.tally import BATCHES, Tally, drawn_outputs
from widelimit._limit.kernels import distinct_rows
from widelimit._support.checks import Array
from widelimit._support.errors import InputError, ResourceError
from widelimit._support.parallel import Runner
from widelimit._torch import TorchModel
from widelimit._torch.running import calls, last_layer, readout
from widelimit._torch.running.draws import measure_draws

BATCH_ROWS = 64
_BUDGET = 12e9  # Nanoseconds on one core, at effort 1.
_OVERRUN = 10
_LEAST_DRAWS, _ENOUGH_DRAWS, _MOST_DRAWS = 128, 1000, 6000
_LAW_DRAWS, _PILOT_DRAWS = 128, 16
_OUTPUTS = 2e6  # For the histograms, at effort 1.
_ROUNDINGS = 1000


def measure_model(
    model: TorchModel,
    x: Any,
    of: str,
    effort: float,
    stream: np.random.SeedSequence,
    runner: Runner,
    may_round: bool = True,
) -> tuple[Measurement | None, str]:
    """As `measure_network`. A costly module `may_round` to single precision."""
    generator, given = np.random.default_rng(stream.spawn(1)[0]), calls.checked_inputs(x)
    batch = given[np.sort(generator.permutation(len(given))[:BATCH_ROWS])]
    with model._trial(batch) as (module, batch):
        name = readout.find_readout(module, batch)
        draws, single = _affordable(module, batch, name, effort, may_round)
        build = model._more_like(module)
    rows = np.arange(len(batch))
    if of == "differences":
        rows = np.unique(distinct_rows(batch.astype(float))[1], return_index=True)[1]
    items = choose_items(of, batch.astype(float), rows, MOST_ITEMS, generator)
    if len(batch) < len(given):
        items = items.among(math.comb(len(given), items.rows.shape[1]))

    def measure(read: Any, count: int) -> Any:
        return measure_draws(build, read, batch, count, stream.spawn(1)[0], runner)

    layer = None
    if name:
        weights, biases = zip(
            *measure(functools.partial(last_layer.first_unit, name), _LAW_DRAWS), strict=True
        )
        layer = last_layer.last_layer(np.array(weights), np.array(biases))
    read = functools.partial(last_layer.read_features, name if layer else None, single)
    pilot = np.array(list(measure(read, _PILOT_DRAWS)))
    scale, bias = (
        (layer.weight_deviation, layer.bias_deviation * (of == "outputs")) if layer else (1.0, 0.0)
    )

    def features_of(values: Array) -> Array:
        chosen = values[..., items.rows, :] * scale
        return chosen[..., 0, :] - chosen[..., 1, :] if items.are_pairs else chosen[..., 0, :]

    centres = features_of(pilot).mean(axis=0) * (layer is None)
    units = np.hypot(_deviations(features_of(pilot) - centres), bias)
    sizes = _deviations(pilot[:, items.rows[:, 0]]) * scale
    kept = units > _ROUNDINGS * np.finfo(np.float32 if single else float).eps * sizes
    if single and not kept.all():
        return measure_model(model, x, of, effort, stream, runner, may_round=False)
    items, centres, units = items.kept(kept), centres[kept], units[kept]
    if not kept.any():
        return None, ""

    tally, numbers = Tally.empty(BATCHES, len(units)), np.arange(len(units))
    replicates = int(np.clip(effort * _OUTPUTS / draws / len(units), 1, 256))
    for draw, values in enumerate(measure(read, draws)):
        features, part = (features_of(values) - centres) / units[:, None], tally.batch(draw)
        if layer:
            part.add_moments(numbers, features[..., None], layer.laws.weights)
            features = drawn_outputs(features, layer.laws, bias / units, replicates, generator)
        part.add_outputs(numbers, features)
    found = Measurement(
        tally=tally,
        items=items,
        width=model.width,
        laws=layer and layer.laws,
        bias=bias / units,
        depth=1,
        bias_deviation=bias,
        shape_error=2 * layer.bias_error * float(np.square(bias / units).mean()) if layer else 0.0,
    )
    what = "the last layer's input" if layer else "the first output itself"
    phrase = (
        f"{what} in {draws:,} modules of width {model.width:,}{' in float32' * single}, on {items}"
    )
    if len(batch) < len(given):
        phrase += f" from one random batch of {len(batch)}"
    if not layer:
        phrase += (
            " (no last Linear with independent weights of a known law was found, so a small "
            "distance is not resolved)"
        )
    return found, f"{phrase}, against the Gaussian of the model's own mean and variance"


def affordable_draws(model: TorchModel, x: Any) -> int:
    """How many draws `measure_model` would take at effort 1, or 0 if that would overrun."""
    with model._trial(calls.checked_inputs(x)[:BATCH_ROWS]) as (module, batch):
        draws, _ = _affordable(module, batch, readout.find_readout(module, batch), 1.0, True)
    return draws * (draws > _LEAST_DRAWS)


def _deviations(features: Array) -> Array:
    """The root mean square length over draws, of features (draws, items, terms)."""
    return np.hypot.reduce(features, axis=(0, 2), initial=0.0) / math.sqrt(len(features))


def _affordable(
    module: Any, x: Any, name: str | None, effort: float, may_round: bool
) -> tuple[int, bool]:
    """The number of draws, and whether they are worth running in single precision."""
    building, running = last_layer.draw_nanoseconds(module, x)
    single = may_round and _BUDGET / (building + running) < _ENOUGH_DRAWS and running > building
    if single:
        try:
            last_layer.read_features(name, single, module, x)
            running /= last_layer.SINGLE_PRECISION_GAIN
        except InputError:  # It holds a part that works in float64 only.
            single = False
    draws = min(_BUDGET / (building + running), _MOST_DRAWS)
    if max(effort, 1) * draws * _OVERRUN < _LEAST_DRAWS:
        raise ResourceError(
            f"This module is too large to sample at effort={effort:g}. Use fewer or smaller inputs "
            f"or a lower width, or raise effort to {math.ceil(_LEAST_DRAWS / _OVERRUN / draws)}."
        )
    return max(round(effort * draws), _LEAST_DRAWS), single
