"""The fully connected network."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from widelimit._networks.activations import Activation, as_activation
from widelimit._networks.affine import PARAMETERIZATIONS, Trainable, checked_trainable
from widelimit._networks.base import InputSize, with_input_size
from widelimit._networks.laws import LAWS
from widelimit._networks.layers import MAX_WIDTH, Dense, Nonlinearity, Sequential
from widelimit._networks.operation import Call, Signal, Wiring
from widelimit._networks.variances import checked_variance
from widelimit._support import checks
from widelimit._support.arrays import is_traced
from widelimit._support.errors import InputError
from widelimit._support.phrases import option
from widelimit._support.results import Result

MAX_DEPTH = 100_000


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class MLP(Result):
    """A fully connected network at initialisation. Its input dimension is read from the inputs.

    Parameters
    ----------
    hidden
        The width of each hidden layer. ``[]`` gives a linear layer.
    outputs
        The number of output units.
    activation
        A built-in's name, or the result of `activation` or `custom_activation`.
    weight_variance, bias_variance
        Weights have variance ``weight_variance / fan_in``, and biases ``bias_variance``.
        Each is one number, or one for each of the ``len(hidden) + 1`` affine layers.
    weights
        The law of the weights: "gaussian", "uniform", "rademacher" or "truncated_normal"
        (a normal cut at two deviations), always scaled to the stated variance.
    biases
        The law of the biases. By default, that of the weights.
    parameterization, trainable
        What gradient descent moves, as for `layers.Dense`. Only the NTK depends on them.
        `trainable` may be a list, with one entry for each affine layer.
    input_features
        If given, inputs with another number of features are refused. `from_torch` sets it. It is
        only a check, so it is not printed, and networks that differ in nothing else are equal.
    """

    hidden: tuple[int, ...]
    outputs: int
    activation: Activation
    weight_variance: float | tuple[float, ...]
    bias_variance: float | tuple[float, ...]
    weights: str
    biases: str | None
    parameterization: str = "ntk"
    trainable: Trainable | tuple[Trainable, ...] = True
    input_features: int | None = dataclasses.field(default=None, compare=False)

    def __init__(
        self,
        hidden: Sequence[int],
        *,
        outputs: int = 1,
        activation: str | Activation = "relu",
        weight_variance: float | Sequence[float] = 1.0,
        bias_variance: float | Sequence[float] = 0.0,
        weights: str = "gaussian",
        biases: str | None = None,
        parameterization: str = "ntk",
        trainable: Trainable | Sequence[Trainable] = True,
        input_features: int | None = None,
    ) -> None:
        if input_features is not None:
            input_features = checks.integer(input_features, "input_features")
        widths, variance = _widths(hidden), checked_variance
        layers = len(widths) + 1
        vars(self).update(
            hidden=widths,
            outputs=checks.integer(outputs, "outputs", maximum=MAX_WIDTH),
            activation=as_activation(activation),
            weight_variance=_per_layer(
                weight_variance, option("weight_variance"), layers, variance
            ),
            bias_variance=_per_layer(bias_variance, option("bias_variance"), layers, variance),
            weights=checks.one_of(weights, "weights", LAWS),
            biases=None if biases is None else checks.one_of(biases, "biases", LAWS),
            parameterization=checks.one_of(parameterization, "parameterization", PARAMETERIZATIONS),
            trainable=_per_layer(trainable, "trainable", layers, checked_trainable),
            input_features=input_features,
        )

    def to_dict(self) -> dict[str, Any]:
        """The network's settings as plain Python values."""
        settings = super().to_dict()
        del settings["input_features"]
        return settings

    @property
    def _input_size(self) -> InputSize | None:
        return InputSize("features", self.input_features) if self.input_features else None

    @property
    def weight_variances(self) -> tuple[float, ...]:
        """The weight variance of each affine layer, first layer first."""
        return self._for_each_layer(self.weight_variance)

    @property
    def bias_variances(self) -> tuple[float, ...]:
        """The bias variance of each affine layer, first layer first."""
        return self._for_each_layer(self.bias_variance)

    @property
    def is_gaussian(self) -> bool:
        """Whether every weight and bias is Gaussian."""
        return self.weights == "gaussian" and (
            self.biases in (None, "gaussian") or not any(self.bias_variances)
        )

    def _as_layers(self) -> Sequential:
        shared = {name: getattr(self, name) for name in ("weights", "biases", "parameterization")}

        made: dict[Any, Dense] = {}  # Deep networks repeat one layer.

        def dense(width: int, weight: float, bias: float, trainable: Trainable) -> Dense:
            # Equal variances may differ in their range, and traced ones cannot be compared.
            if (key := (width, id(weight), id(bias), trainable)) not in made:
                made[key] = Dense(
                    width, weight_variance=weight, bias_variance=bias, trainable=trainable, **shared
                )
            return made[key]

        settings = self.weight_variances, self.bias_variances, self._for_each_layer(self.trainable)
        affine = map(dense, (*self.hidden, self.outputs), *settings)
        nonlinearity = Nonlinearity(self.activation)
        chain = [each for layer in affine for each in (layer, nonlinearity)][:-1]
        return with_input_size(Sequential(*chain), self._input_size)

    def _wire(self, signal: Signal) -> Wiring:
        """An affine layer and its activation share one number."""
        if signal.positions:
            raise InputError(
                "An MLP takes x of shape (inputs, features), not images. Use "
                "x.reshape(len(x), -1), or build a convolutional network from widelimit.layers."
            )
        if self._input_size:
            self._input_size.check(signal.shape)
        for place, layer in enumerate(self._as_layers().layers):
            where = f"layer {place // 2 + 1} ({type(layer).__name__})"
            signal = yield Call(layer, (signal,), where)
        return signal

    def _for_each_layer(self, value: Any) -> tuple[Any, ...]:
        return value if isinstance(value, tuple) else (value,) * (len(self.hidden) + 1)

    def __repr__(self) -> str:
        # A stored format: its hash identifies sweep journals and unfinished kernels.
        settings = self.to_dict() | {"activation": self.activation}
        if len(self.hidden) > 4 and len(set(self.hidden)) == 1:
            settings["hidden"] = f"[{self.hidden[0]}] * {len(self.hidden)}"
        for name in ("weights", "biases", "parameterization", "trainable"):
            if (chosen := settings.pop(name)) != getattr(Dense, name):  # Not the default.
                settings[name] = repr(chosen)
        return f"MLP({', '.join(f'{name}={value}' for name, value in settings.items())})"


def _is_list(value: Any) -> bool:
    scalar = isinstance(value, str | bytes) or getattr(value, "ndim", None) == 0
    return isinstance(value, Iterable) and not scalar


def _widths(hidden: Any) -> tuple[int, ...]:
    if not _is_list(hidden):
        raise InputError(f"hidden must be a list of widths, such as [256, 256]; got {hidden!r}.")
    widths = checks.at_most(hidden, "hidden", MAX_DEPTH)
    return tuple(
        checks.integer(width, f"hidden[{index}]", maximum=MAX_WIDTH)
        for index, width in enumerate(widths)
    )


def _per_layer(value: Any, name: str, layers: int, check: Callable[[Any, str], Any]) -> Any:
    if not _is_list(value):
        return check(value, name)
    if is_traced(value):  # PyTorch's iteration gives views that an optimiser's step would spoil.
        value = [value[index] for index in range(len(value))]
    values = checks.at_most(value, name, MAX_DEPTH + 1)
    if len(values) != layers:
        raise InputError(
            f"{name} has {len(values)} entries, but the network has {layers} affine layers "
            f"(one more than its hidden layers). Give one number, or {layers}."
        )
    return tuple(check(each, f"{name}[{index}]") for index, each in enumerate(values))
