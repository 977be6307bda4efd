"""The kernel rule of each operation. Importing a module enters its rules in `kernel_rules`."""

from widelimit._limit.kernels.rules import activation, affine, dropout, merge, mixing, norm, spatial
