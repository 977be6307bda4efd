"""Every layer, in one place. Pickles find them here, and hold their fields.

Older pickles name the files that define them, so one that is removed goes into `stored._MOVED`.
"""

from widelimit._networks.affine import MAX_WIDTH, Affine, Conv, ConvTranspose, Dense
from widelimit._networks.attention import Attend, PositionalEmbedding, Positions, SelfAttention
from widelimit._networks.base import Layer
from widelimit._networks.branches import Concatenate, Product, Residual, Sequential, Sum, Wired
from widelimit._networks.graphs import Aggregate, graph_inputs
from widelimit._networks.merges import Add, Join, Multiply
from widelimit._networks.pointwise import Dropout, Identity, LayerNorm, Nonlinearity, Scale
from widelimit._networks.pooling import AvgPool, Flatten, GlobalAvgPool, GlobalSumPool, SumPool
