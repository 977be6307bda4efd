"""The Gaussian process that a neural network becomes at infinite width, and how far away it is."""

import lazy_loader as _lazy_loader

from widelimit import stored as _stored

__version__ = "2.0.0"

# __init__.pyi lists the public names. Each loads on first use, which keeps the command quick.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
_stored._serve_moved_modules()
