"""The check that a layer's deviation is still within reach of float64."""

from widelimit._support.errors import FloatRangeError
from widelimit._support.phrases import option


def check_deviation(deviation: float, limit: float, layer: int) -> None:
    """Raise unless 1/`limit` < `deviation` < `limit`."""
    if not 1 / limit < deviation < limit:
        raise FloatRangeError(
            f"The variance {'vanishes' if deviation < 1 else 'overflows'} at layer {layer}: it "
            f"leaves the range of float64. Rescale x, or bring {option('weight_variance')} "
            "closer to critical_weight_variance."
        )
