"""The kernel engine: the NNGP kernel and the NTK of any network."""

from widelimit._limit.kernels.driver import kernel_diagonals, kernel_matrices
from widelimit._limit.kernels.layerwise import layer_matrices
from widelimit._limit.kernels.propagation import SignalPropagation, phase_grid, signal_propagation
from widelimit._limit.kernels.public import Kernels, kernels, layer_kernels, limit_size, nngp, ntk
from widelimit._limit.kernels.tiling import distinct_points, distinct_rows
from widelimit._limit.kernels.variance_map import critical_weight_variance
