"""Both kernels on PyTorch or JAX arrays, with gradients, under `jit`, and on any device.

This is also the plain statement of the rules. Read `_layers.py` first, and then `_moments.py`.
"""

from widelimit.differentiable._public import kernels, nngp, ntk

__all__ = ["kernels", "nngp", "ntk"]
