"""Proven upper bounds on the distance between a network and its limit."""

from widelimit._bounds.spectra import MAX_ROWS, Spectra, layer_spectra, why_no_bound
from widelimit._bounds.sup_norm import SupNormBound, sup_norm_bound
from widelimit._bounds.theorem import Bound, bound, bound_from

__all__ = [
    "MAX_ROWS",
    "Bound",
    "Spectra",
    "SupNormBound",
    "bound",
    "bound_from",
    "layer_spectra",
    "sup_norm_bound",
    "why_no_bound",
]
