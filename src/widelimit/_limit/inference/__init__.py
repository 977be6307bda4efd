"""Prediction with the limit: posteriors, training curves and tuning."""

from widelimit._limit.inference.flow import GradientFlow, gradient_flow
from widelimit._limit.inference.gaussian_process import Posterior, posterior
from widelimit._limit.inference.prediction import Prediction
from widelimit._limit.inference.tuning import Tuning, tune
