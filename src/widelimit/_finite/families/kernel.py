"""The covariances of a family's modules, and the kernel that they tend to."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from widelimit._finite.families.extrapolation import FITTED_WIDTHS, exact_power, powers
from widelimit._finite.families.ladder import choose_ladder
from widelimit._finite.families.rungs import Ladder, Rung
from widelimit._finite.families.saturation import STRANDED
from widelimit._support import tasks
from widelimit._support.budget import checked_effort
from widelimit._support.checks import Array
from widelimit._support.errors import InputError, NotCoveredError, warn_accuracy
from widelimit._support.jackknife import BATCHES, replicated_sums, standard_error
from widelimit._support.parallel import Runner
from widelimit._support.results import Result
from widelimit._support.streams import Seed, whole_seed
from widelimit._torch import TorchModel
from widelimit._torch.running.draws import measure_draws, stacked
from widelimit._torch.running.model import CheckedModel

_COPIES = 200  # Kernels that are held: the replicates at each width, and the fits through them.
_NEGLIGIBLE = 0.01  # Of the kernel's size. A smaller doubt is left to the standard error.


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class EstimatedKernel(Result):
    """What `estimate_nngp` found.

    Attributes
    ----------
    value, standard_error
        Arrays of shape (inputs, inputs). The error covers sampling, and what the extrapolation
        was seen to miss.
    exponent
        The outputs were divided by the width to this power. It is 0 unless they vanish or diverge.
    method
        What was sampled.
    """

    value: Array
    standard_error: Array
    exponent: float
    method: str

    def __repr__(self) -> str:
        error = np.linalg.norm(self.standard_error) / (np.linalg.norm(self.value) or 1)
        return (
            f"EstimatedKernel({len(self.value)} × {len(self.value)}, with a standard error of "
            f"{error:.2%} in root mean square, exponent={self.exponent:g})"
        )


def estimate_nngp(
    model: TorchModel,
    x: Any,
    *,
    effort: float = 1.0,
    rng: Seed = None,
    workers: int | None = None,
    executor: Any = None,
    progress: bool = False,
) -> EstimatedKernel:
    """The limit of E f(x) f(x′) as `model` widens, averaged over its outputs f, by sampling.

    It serves layers that do not convert, such as BatchNorm, max pooling, recurrence, embeddings and
    softmax attention. Modules of four widths are drawn, and their mean covariance is extrapolated
    as K + c / width + d / width². If the outputs vanish or diverge, their power of the width is
    divided out. It raises `NotCoveredError` if modules that can be built do not show the limit.

    Parameters
    ----------
    model
        A `TorchModel`. Its own width only says which other widths can be built.
    x
        As the model takes it. All rows run as one batch.
    effort, rng, workers, executor, progress
        As for `marginal_distance`.
    """
    if not isinstance(model, TorchModel):
        raise InputError(
            f"model must be a TorchModel; got a {type(model).__name__}. For a network, nngp gives "
            "the kernel exactly."
        )
    effort, seed = checked_effort(effort), whole_seed(rng)
    runner, checked = Runner(workers, executor, progress), CheckedModel(model, x)
    tasks.require_room_for_kernels(_COPIES, len(checked.x))
    ladder = choose_ladder(checked, effort, with_own=False)
    if len(ladder.rungs) < FITTED_WIDTHS:
        raise NotCoveredError(
            "The limit needs modules of several widths, but make fails at most multiples of "
            f"{model.width:,}. For the kernels of this width, use sample_kernels."
        )
    if ladder.is_stranded:
        raise NotCoveredError(f"{STRANDED} For the kernels of this width, use sample_kernels.")
    return _extrapolated(ladder, np.array([_mean(each, seed, runner) for each in ladder.rungs]))


def sampled_covariances(
    model: CheckedModel, draws: int, stream: np.random.SeedSequence, runner: Runner
) -> Array:
    """Those of `sample_kernels`. All outputs count, so a tied readout is taken as it is."""
    from widelimit._torch.running import readout  # It imports PyTorch.

    tasks.require_room_for_kernels(draws, len(model.x))
    sources = readout.find_sources(model.build, model.x, with_tied=False)
    read = functools.partial(readout.covariance, sources)
    kernels = measure_draws(model.build, read, model.x, draws, stream, runner)
    kernels_drawn = stacked(kernels, draws, (len(model.x),) * 2)
    for kernel in kernels_drawn:
        kernel[:] = tasks.symmetric(kernel)
    kernels_drawn += readout.bias_square(sources)
    return kernels_drawn


def _mean(rung: Rung, seed: int, runner: Runner) -> Array:
    from widelimit._torch.running.readout import covariance  # It imports PyTorch.

    sums = np.zeros((BATCHES, len(rung.model.x), len(rung.model.x)))
    read = functools.partial(covariance, rung.sources)
    for draw, kernel in enumerate(rung.measure(read, seed, runner)):
        sums[draw % BATCHES] += kernel
    return replicated_sums(sums) / replicated_sums(np.full((BATCHES, 1, 1), rung.draws / BATCHES))


def _extrapolated(ladder: Ladder, kernels: Array) -> EstimatedKernel:
    """The last biases are known exactly, so only the `kernels` without them are extrapolated."""
    from widelimit._torch.running.readout import bias_square  # It imports PyTorch.

    widths, traces = ladder.widths, np.einsum("wrii->wr", kernels)[..., None]
    biases = np.array([bias_square(each.sources) for each in ladder.rungs])
    of_weights = float(powers(widths, np.log(traces))[0]) if traces.all() else -math.inf
    power = max(of_weights, of_biases := exact_power(widths, biases))
    power = 0.0 if power == -math.inf else power
    value, error = np.zeros((2, *kernels.shape[2:]))
    if of_weights == power:
        scaled = kernels.reshape(*kernels.shape[:2], -1) / widths[:, None, None] ** power
        series, size = ladder.series(scaled), math.sqrt(np.square(scaled[-1, 0]).mean())
        value = series.limit[0].reshape(value.shape)
        error = np.hypot(standard_error(series.limit), series.errors / 2).reshape(value.shape)
        if not series.is_settled and series.error > _NEGLIGIBLE * size:
            warn_accuracy(
                f"The kernel is still changing at width {series.widths[-1]:,.0f}. This is its "
                "value there, and the limit may lie further off than the standard error says."
            )
    if of_biases == power:
        value = value + biases[-1] / widths[-1] ** power
    return EstimatedKernel(
        value=tasks.symmetric(value),
        standard_error=tasks.symmetric(error),
        exponent=power / 2,
        method=f"sampled: {ladder}, extrapolated in 1/width",
    )
