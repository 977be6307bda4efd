"""The weight variance at the edge of chaos."""

import numpy as np

from widelimit._limit.kernels.variance_map import (
    UNBOUNDED,
    VANISHED,
    drifts,
    first_root,
    neuron_moments,
)
from widelimit._networks.activations import (
    Activation,
    as_activation,
    second_moment,
    warn_if_inaccurate,
)
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import NotCoveredError, warn_accuracy
from widelimit._support.ratios import ratio

_VARIANCES = np.geomspace(1e-12, 1e8, 101)
_NUDGE = 1e-3
_MOMENT_ERROR = 1e-9


def critical_weight_variance(activation: str | Activation, *, bias_variance: float = 0.0) -> float:
    """The weight variance at which a deep network neither merges nor separates nearby inputs.

    It is the w with w E f′(u)² = 1, where u has the variance q that the layers preserve,
    q = w E f(u)² + `bias_variance` (Poole et al. 2016; Schoenholz et al. 2017). It is 2 for ReLU,
    whatever the bias, and 1 for tanh without one. Where no such q exists, because the variance
    grows for ever, it is the limit for large q. Where several do, it is that of the smallest.

    If the layers drive other variances away from q, as under GELU and SiLU, no deep network stays
    critical, and an `AccuracyWarning` says so.
    """
    f = as_activation(activation)
    bias_variance = checks.real(bias_variance, "bias_variance", minimum=0)
    if f.slopes is not None:
        return 2 / (f.slopes[0] ** 2 + f.slopes[1] ** 2)

    def excess(variances: Array) -> Array:
        """How much one layer raises a variance, relatively, at the w that is critical there."""
        found = neuron_moments(f, variances)
        return ratio(1.0, found.gain, np.inf) + bias_variance / variances - 1

    if not bias_variance and f(np.zeros(1)).item() == 0:
        variance = VANISHED  # Zero is preserved, and only the slopes beside it count.
    else:
        grid = bias_variance * (1 - 1e-9) + _VARIANCES * max(1.0, bias_variance)
        variance = first_root(excess, grid) or UNBOUNDED
    found, other = (neuron_moments(f, each) for each in (variance, 4 * variance))
    slope = found.slope_square.item()
    if not 1e-100 < slope < np.inf or (
        variance in (VANISHED, UNBOUNDED) and drifts(slope, other.slope_square.item())
    ):
        raise NotCoveredError(
            f"The activation {f} has no critical weight variance with bias_variance="
            f"{bias_variance:g}: none gives w E f′² = 1 at a preserved variance."
        )
    warn_if_inaccurate(found.error)
    # The fixed point is unstable if a layer makes a slightly larger variance larger still.
    nudged = variance * (1 + _NUDGE) if variance > VANISHED else _NUDGE
    mapped = second_moment(f, nudged) / slope + bias_variance
    if variance < UNBOUNDED and mapped > nudged * (1 + _MOMENT_ERROR):
        warn_accuracy(
            f"With {f} and weight_variance={1 / slope:.6g}, the preserved variance "
            f"{variance if variance > VANISHED else 0:.3g} is unstable: a larger one grows with "
            "every layer, so a deep network does not stay critical. A LayerNorm before each "
            "activation keeps the variance bounded."
        )
    return 1 / slope
