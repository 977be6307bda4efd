"""The regressor and the classifier."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from widelimit._limit.families import Layout, Model, arranged
from widelimit._limit.inference.choice import ARCHITECTURE, VARIANCES, Settings
from widelimit._limit.inference.fitting import fit
from widelimit._limit.inference.sparse import Inducing
from widelimit._networks import Network
from widelimit._networks.activations import Activation
from widelimit._networks.graph.rescaling import with_variances
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import InputError, warn_accuracy
from widelimit._support.parallel import Runner
from widelimit.sklearn._kernel import NetworkParameters
from widelimit.stored import stored_by_name


# Not a dataclass: Dask would know it by its fields alone, and take one fit for another.
class _NetworkEstimator(NetworkParameters, BaseEstimator):
    weight_variance: float | None = None  # Pickles of version 1.0 have none of these.
    bias_variance: float | None = None
    tune: bool = False
    inducing: Inducing = None
    _layout: Layout = None

    def __init__(
        self,
        net: Network | Model | None = None,
        *,
        kernel: str = "nngp",
        depth: int | None = None,
        activation: str | Activation | None = None,
        weight_variance: float | None = None,
        bias_variance: float | None = None,
        noise_variance: ArrayLike | None = None,
        tune: bool = False,
        inducing: Inducing = None,
        image_shape: tuple[int, int, int] | None = None,
        workers: int | None = None,
    ) -> None:
        self.net = net
        self.kernel = kernel
        self.depth = depth
        self.activation = activation
        self.weight_variance = weight_variance
        self.bias_variance = bias_variance
        self.noise_variance = noise_variance
        self.tune = tune
        self.inducing = inducing
        self.image_shape = image_shape
        self.workers = workers

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    def _fit(self, X: ArrayLike, y: ArrayLike, weights: ArrayLike | None, classify: bool) -> None:
        self.__dict__.pop("_model", None)  # A fit that fails must not leave the one before it.
        checks.refuse_non_numbers(X, "X")
        checks.refuse_non_numbers(y, "y")
        numeric = not classify
        X, y = validate_data(self, X, y, allow_nd=True, multi_output=numeric, y_numeric=numeric)
        if classify:
            check_classification_targets(y)
        x, self._read = self._shaped(X), None  # What `make` builds may have changed.
        _, self._layout = self._network(x)
        x, net, inducing = arranged(self._layout, x), self._architecture(), self.inducing
        kept = {name for name in (*ARCHITECTURE, *VARIANCES) if getattr(self, name) is not None}
        if kept.intersection(VARIANCES):
            net = with_variances(net, *self._variances().values())
        if not isinstance(self.tune, bool | np.bool_):
            raise InputError(f"tune must be True or False; got {self.tune!r}.")
        if inducing is not None and not np.isscalar(inducing):
            checks.same_order(inducing, "inducing", tuple(getattr(self, "feature_names_in_", ())))
            inducing = arranged(self._layout, self._shaped(inducing, "inducing"), "inducing")
        settings = Settings(
            classify=classify,
            kernel=self.kernel,
            noise_variance=self.noise_variance,
            inducing=inducing,
            tune=bool(self.tune),
            kept=kept if self.net is None else kept.union(ARCHITECTURE),
        )
        model, choice, self.inducing_ = fit(net, x, y, settings, Runner(self.workers), weights)
        self.net_, self.feature_scales_ = choice.net, choice.scales
        self._model: Any = model  # Each subclass knows which kind it has.

    def _tests(self, X: ArrayLike) -> tuple[Array, Runner]:
        check_is_fitted(self)
        checks.refuse_non_numbers(X, "X")
        x = self._shaped(validate_data(self, X, reset=False, allow_nd=True))
        x, scales = arranged(self._layout, x, "X"), getattr(self, "feature_scales_", None)
        return x if scales is None else x * scales, Runner(self.workers)


@stored_by_name
class NetworkRegressor(RegressorMixin, _NetworkEstimator):
    """The posterior of an infinitely wide network, on centred targets.

    Parameters
    ----------
    net, kernel, image_shape, workers
        As for `NetworkKernel`. X may also hold images, as (inputs, rows, columns, channels).
    depth, activation, weight_variance, bias_variance
        These replace the settings of `net`, as in a grid search. The first two need a plain stack.
    noise_variance
        In the squared units of y: one number, or one for each target. Marginal likelihood chooses
        each target's scale, and by default its noise too.
    tune
        Let the leave-one-out error, on at most 1000 rows, choose the variances, and for a plain
        stack a scale for each feature. Without `net`, it also chooses the depth and the activation.
        Of these four settings, those that you give are kept. Standardise X first.
    inducing
        As for `posterior`: a count or an array of inputs, for the sparse approximation. Without it
        the fit is exact, unless that would not fit in memory or `tune` meets over 20,000 rows. It
        then takes 2000 inducing rows, and an `AccuracyWarning` says so.

    Attributes
    ----------
    net_, feature_scales_
        The network in use, and what each feature is multiplied by on its way in, or None.
    noise_variance_
        The noise variance in use, in the squared units of y, for each target.
    inducing_
        The number of inducing inputs in use, or None if the fit is exact.
    """

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """A row of weight w has 1/w of the noise variance, and so acts as w copies of it would."""
        self._fit(X, y, sample_weight, classify=False)
        deviation = self._model.noise_deviation
        with np.errstate(over="ignore"):
            self.noise_variance_ = np.square(deviation)
        if self.noise_variance is not None:  # To the last digit.
            given = np.reshape(self.noise_variance, -1).astype(float)
            self.noise_variance_ = np.resize(given, np.shape(deviation))[()]
        if np.any(np.isinf(self.noise_variance_) | (self.noise_variance_ == 0) & (deviation > 0)):
            warn_accuracy(
                "The squares of y are beyond float64, and so is noise_variance_. Predictions are "
                "not affected. To read the noise, scale y."
            )
        return self

    def predict(
        self,
        X: ArrayLike,
        return_std: bool = False,
        return_cov: bool = False,
        *,
        include_noise: bool = True,
    ) -> Any:
        """The mean, and either the standard deviation or the covariance if you ask for one.

        Both are those of new observations of weight 1, so they include the noise. For those of the
        function alone, give ``include_noise=False``. The covariance has the shape (tests, tests),
        or (tests, tests, targets).
        """
        if return_std and return_cov:
            raise InputError("Ask for return_std or for return_cov, not for both.")
        tests = self._tests(X)
        if return_std:
            mean, deviation = self._model.predict(*tests)
            return mean, np.hypot(deviation, self._model.noise_deviation if include_noise else 0)
        if not return_cov:
            return self._model.mean(*tests)
        mean, covariance = self._model.predict_jointly(*tests)
        if include_noise:
            covariance[np.diag_indices(len(mean))] += self.noise_variance_
        return mean, covariance

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """R², as scikit-learn defines it, for targets of any size."""
        checks.refuse_non_numbers(y, "y")
        predicted, truth = self.predict(X), check_array(y, ensure_2d=False, input_name="y")
        # A power of two scales exactly, and keeps the squares in range.
        exponent = np.frexp(np.abs(truth).max(axis=0))[1]
        if predicted.shape[1:] != np.shape(exponent):
            exponent = exponent.max()
        scaled = (np.ldexp(each, -exponent) for each in (truth.astype(float), predicted))
        return r2_score(*scaled, sample_weight=sample_weight)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


@stored_by_name
class NetworkClassifier(ClassifierMixin, _NetworkEstimator):
    """Regression on centred one-hot labels, as in Lee et al. (2018).

    The parameters are those of `NetworkRegressor`.

    Attributes
    ----------
    classes_
        The labels, sorted.
    noise_variance_
        The noise variance in use, on the scale of the one-hot labels.
    net_, feature_scales_, inducing_
        As for `NetworkRegressor`.
    """

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """A row of weight w acts as w copies of it would."""
        self._fit(X, y, sample_weight, classify=True)
        self.classes_ = self._model.classes
        noise: Any = self.noise_variance
        chosen = self._model.scores.noise_deviation[0] ** 2
        self.noise_variance_ = float(chosen if noise is None else noise)
        return self

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """The accuracy."""
        checks.refuse_non_numbers(y, "y")
        return super().score(X, y, sample_weight)

    def decision_function(self, X: ArrayLike) -> Array:
        """The score of each class; for two classes, the second's less the first's."""
        tests = self._tests(X)
        scores = self._model.decision_scores(*tests)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """The class with the highest score."""
        tests = self._tests(X)
        return self.classes_[self._model.decision_scores(*tests).argmax(axis=1)]

    def predict_proba(self, X: ArrayLike) -> Array:
        """The probability of each of `classes_`, calibrated on leave-one-out scores."""
        tests = self._tests(X)
        return self._model.probabilities(*tests)
