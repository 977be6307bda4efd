"""Infinitely wide networks as scikit-learn kernels and estimators. Needs the extra [sklearn]."""

from widelimit._support.errors import import_extra

import_extra("sklearn", "sklearn")

from widelimit.sklearn._estimators import NetworkClassifier, NetworkRegressor  # noqa: E402
from widelimit.sklearn._kernel import NetworkKernel  # noqa: E402

__all__ = ["NetworkClassifier", "NetworkKernel", "NetworkRegressor"]
