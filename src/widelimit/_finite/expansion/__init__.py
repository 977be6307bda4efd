"""The mean and covariance of a finite network's kernel, to first order in 1/width."""

from widelimit._finite.expansion.public import FiniteWidthCorrections, finite_width_corrections
