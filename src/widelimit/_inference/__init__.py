"""Prediction with the limit: posteriors, training curves and tuning."""

from widelimit._inference.fitting import Settings, fit_classifier, fit_regressor
from widelimit._inference.flow import GradientFlow, gradient_flow
from widelimit._inference.gaussian_process import Posterior
from widelimit._inference.learners import Classifier, Regressor
from widelimit._inference.prediction import Prediction
from widelimit._inference.regression import posterior
from widelimit._inference.tuning import Tuning, tune
