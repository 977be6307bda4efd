"""Stands in for `neural_tangents`, with or without JAX: `import widelimit.compat as nt`.

See docs/guides/neural-tangents.md for what differs, and for what is left out.
"""

from widelimit.compat import predict, stax
from widelimit.compat._empirical import (
    NtkImplementation,
    empirical_kernel_fn,
    empirical_nngp_fn,
    empirical_ntk_fn,
    linearize,
)
from widelimit.compat._kernel import Kernel
from widelimit.compat._left_out import refusing_names as _refusing_names
from widelimit.compat._monte_carlo import batch, monte_carlo_kernel_fn

__all__ = [
    "Kernel",
    "NtkImplementation",
    "batch",
    "empirical_kernel_fn",
    "empirical_nngp_fn",
    "empirical_ntk_fn",
    "linearize",
    "monte_carlo_kernel_fn",
    "predict",
    "stax",
]

NtkImplementation.__module__ = __name__  # Pickle names it by its module.

__getattr__ = _refusing_names(
    __name__,
    {
        "empirical_ntk_vp_fn": "Use jax.vjp and then jax.jvp.",
        "taylor_expand": "Use linearize for the first order.",
        "experimental": "",
    },
)
