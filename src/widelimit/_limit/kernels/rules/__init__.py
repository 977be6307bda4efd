"""The kernel rules of each operation."""

import functools

from widelimit._limit.kernels.rule import KernelRule
from widelimit._limit.kernels.rules.activation import Activate
from widelimit._limit.kernels.rules.affine import AffineMap, Gains
from widelimit._limit.kernels.rules.mixing import AttentionWeights, Edges, PositionKernel
from widelimit._limit.kernels.rules.pointwise import Mask, Normalise, Rescale
from widelimit._limit.kernels.rules.spatial import PatchMean, Pool, PoolAll
from widelimit._limit.kernels.rules.sums import AddKernels, MultiplyKernels
from widelimit._networks import layers
from widelimit._networks.affine import trains
from widelimit._networks.graph import Node
from widelimit._networks.operation import Operation
from widelimit._networks.pooling import GlobalPool, WindowPool


@functools.singledispatch
def kernel_rules(op: Operation, node: Node) -> list[KernelRule]:
    """The rules that `node` applies in turn. Another package may register further operations."""
    match op:
        case layers.Dense():
            return [AffineMap.of(node)]
        case layers.Nonlinearity():
            return [Activate(op.activation)]
        case layers.Conv():
            return [PatchMean.of(node), AffineMap.of(node)]
        case layers.Identity():
            return []
        case layers.Flatten() if len(node.input_shape) == 1:  # Vectors are flat already.
            return []
        case layers.Flatten() | WindowPool():
            return [Pool.of(node) if op._mixes_positions else PatchMean.of(node)]
        case GlobalPool():
            return [PoolAll.of(node)]
        case layers.Add():
            return [AddKernels()]
        case layers.Join():
            first, total = node.input_shape[-1], node.channels
            return [AddKernels((first / total, (total - first) / total))]
        case layers.Multiply():
            return [MultiplyKernels()]
        case layers.LayerNorm():
            return [Normalise(op)]
        case layers.Scale():
            return [Rescale(op.factor**2, 0.0, Gains(*map(float, trains(op.trainable))))]
        case layers.Dropout():
            return [Mask(op.rate)] if op.rate else []
        case layers.Attend():
            return [AttentionWeights(op.mechanism)]
        case layers.Aggregate():
            return [Edges()]
        case layers.Positions():
            return [PositionKernel(op._features(node.shape[:-1]))]
    raise NotImplementedError(f"{node.where} has no kernel rule.")
