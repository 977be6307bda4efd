"""The Bayesian posterior of a finite network, and its distance from the limit's."""

from widelimit._conditioning.posterior import FinitePosterior, finite_posterior
from widelimit._conditioning.results import FinitePrediction, LogEvidence, PosteriorDistance
from widelimit._conditioning.width import PosteriorWidth, posterior_width
