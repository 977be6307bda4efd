"""Stands in for `neural_tangents`, without JAX: `import widelimit.compat as nt`.

See docs/guides/neural-tangents.md for what differs, and for what is left out.
"""

from widelimit.compat import predict, stax
from widelimit.compat._functions import batch
from widelimit.compat._kernel import Kernel
from widelimit.compat._left_out import refusing_names as _refusing_names
from widelimit.compat._monte_carlo import monte_carlo_kernel_fn

__all__ = ["Kernel", "batch", "monte_carlo_kernel_fn", "predict", "stax"]

__getattr__ = _refusing_names(
    __name__,
    {
        "empirical_kernel_fn empirical_nngp_fn empirical_ntk_fn empirical_ntk_vp_fn": (
            "Use monte_carlo_kernel_fn, or widelimit.empirical_ntk for a PyTorch module."
        ),
        "linearize taylor_expand": "It needs automatic differentiation.",
        "NtkImplementation": "Leave out the argument `implementation`.",
        "experimental": "",
    },
)
