"""Proven upper bounds on the distance between a network and its limit."""

from widelimit._distance.bounds.spectra import Spectra, spectra_of
from widelimit._distance.bounds.sup_norm import SupNormBound, sup_norm_bound
from widelimit._distance.bounds.theorem import Bound, bound, bound_from
