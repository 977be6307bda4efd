"""A rewrite of the steps that takes convolutions one offset at a time.

Under a convolution, the covariance of position p in one image with p + δ in the other depends only
on covariances with the same offset δ. So each offset is a small image, a *slab*, which stays in
cache through all layers up to the next pooling. Each such stretch of layers is a *stage*. Several
pairs of images go through together, as the *lanes* of a slab's innermost axis.
"""

from widelimit._limit.kernels.offsets.rewrite import by_offsets
from widelimit._limit.kernels.offsets.rule import ByOffsets
