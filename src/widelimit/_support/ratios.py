"""Division in which an empty denominator gives a chosen value."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def ratio(top: Any, bottom: NDArray[Any], empty: float = 0.0) -> NDArray[Any]:
    """top / bottom where bottom is positive, and `empty` elsewhere."""
    positive = bottom > 0
    return np.where(positive, top / np.where(positive, bottom, 1), empty)
