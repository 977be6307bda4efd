"""The mean and covariance of a finite network's kernel, to first order in 1/width."""

from widelimit._corrections.public import FiniteWidthCorrections, finite_width_corrections
