"""The Bayesian posterior of a finite network, and its distance from the limit's."""

from widelimit._finite.conditioning.posterior import FinitePosterior, finite_posterior
from widelimit._finite.conditioning.results import FinitePrediction, LogEvidence, PosteriorDistance
