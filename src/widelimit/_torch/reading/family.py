"""A description of `make(width)` at every width, and of its limit, where its modules convert.

Two modules of different widths are converted. Each size must be linear in the width, and each
variance and factor a constant times a power of a size. The result is checked at two other widths.

A signal's size then goes as a power of the width too. The limit keeps the terms of the highest
power at each layer. That drops PyTorch's default biases, whose variance is 1 / (3 fan-in).
"""

import dataclasses
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from widelimit._limit.kernels import kernel_matrices
from widelimit._networks import Network, layers
from widelimit._networks.activations import Activation, activation
from widelimit._networks.graph import lower
from widelimit._networks.graph.rescaling import with_gaussian_laws
from widelimit._networks.operation import Shape
from widelimit._support.checks import Array
from widelimit._support.errors import NotCoveredError
from widelimit._support.parallel import SERIAL
from widelimit._torch.reading.conversion import Blueprint, Conversion, converted
from widelimit._torch.reading.inputs import probe
from widelimit._torch.reading.ownership import storage_of
from widelimit._torch.running.calls import Module
from widelimit._torch.running.global_state import borrowed
from widelimit._torch.running.initialisation import drawn_laws

# Times the unit. A multiplier of muP is 1 at its base width, and leaves no trace there. So these
# are neither the model's own width nor powers of two.
_FITTED = 3, 5
_LEAST_UNIT, _MOST_UNIT = 16, 64
_MOST_CHECKED_WIDTH = 2048  # A wider module takes many seconds to convert.
_FEW_PARAMETERS = 300_000  # A module of this size converts in a moment.
_PRECISION = 1e-4  # Of a variance that was read from float32 parameters, with room to spare.
_ZERO = -math.inf  # The power of a signal that is 0.


class _Size(NamedTuple):
    """slope × width + offset"""

    slope: Fraction
    offset: Fraction = Fraction(0)

    def at(self, width: int) -> int:
        return max(round(self.slope * width + self.offset), 1)

    def leading(self, width: int) -> float:
        return float(self.slope * width if self.slope else self.offset)


class _Power(NamedTuple):
    """constant × size^exponent"""

    constant: float
    size: _Size
    exponent: float

    def at(self, width: int, leading: bool) -> float:
        size = self.size.leading(width) if leading else self.size.at(width)
        return self.constant * size**self.exponent

    @property
    def growth(self) -> float:
        """Its power of the width."""
        return self.exponent * bool(self.size.slope) if self.constant else _ZERO


class _Affine(NamedTuple):
    channels: _Size
    fan_in: _Size
    weights: _Power  # The variance of one.
    biases: _Power


@dataclasses.dataclass(frozen=True, eq=False)
class Family:
    """The networks that a `TorchModel` draws, as a function of its width."""

    blueprint: Blueprint
    rules: tuple[_Affine | _Power | None, ...]  # For each layer that changes with the width.
    inputs: Callable[[Array], Array]  # From the module's layout to the networks'.

    def at(self, width: int) -> Network:
        return self.blueprint.network(self._layers(width, leading=False))

    def limit(self, width: int) -> Network:
        """The network of this width that has the limit's kernel, times width^(2 `exponent`)."""
        return self.blueprint.network(self._leading(width)[0])

    @property
    def exponent(self) -> float:
        """The size of the outputs goes as this power of the width."""
        power = self._leading(1)[1]
        return 0.0 if power == _ZERO else power

    @staticmethod
    def with_factors_folded(net: Network) -> Network:
        """The same law of outputs, with each factor beside a dense layer moved into its variances.

        The NTK parameterisation and muP then give a plain stack, though its NTK is another one.
        """
        if not isinstance(net, layers.Sequential):
            return net
        parts: list[Any] = []
        for layer in net.layers:
            while parts and isinstance(parts[-1], layers.Scale) and isinstance(layer, layers.Dense):
                variance = _tidy(layer.weight_variance * parts.pop().factor ** 2)
                layer = dataclasses.replace(layer, weight_variance=variance)
            if parts and isinstance(parts[-1], layers.Dense) and isinstance(layer, layers.Scale):
                dense, square = parts.pop(), layer.factor**2
                layer = dataclasses.replace(
                    dense,
                    weight_variance=_tidy(dense.weight_variance * square),
                    bias_variance=_tidy(dense.bias_variance * square),
                )
            parts.append(layer)
        return net if len(parts) == len(net.layers) else layers.Sequential(*parts)

    def _layers(self, width: int, leading: bool) -> list[Any]:
        parts = list(self.blueprint.wired.parts)
        for place, rule in enumerate(self.rules):
            layer: Any = parts[place]
            if isinstance(rule, _Power):
                parts[place] = dataclasses.replace(layer, factor=rule.at(width, leading))
            elif rule:
                fan_in = rule.fan_in.leading(width) if leading else rule.fan_in.at(width)
                parts[place] = dataclasses.replace(
                    layer._with_width(rule.channels.at(width)),
                    weight_variance=_tidy(fan_in * rule.weights.at(width, leading)),
                    bias_variance=_tidy(rule.biases.at(width, leading)),
                )
        return parts

    def _leading(self, width: int) -> tuple[list[Any], float]:
        """The layers without their terms of lower order, and the power of the outputs."""
        wired, parts, powers = self.blueprint.wired, self._layers(width, leading=True), [0.0]
        for place, rule in enumerate(self.rules):
            given = [powers[each] for each in wired.inputs[place]]
            parts[place], power = _leading_layer(parts[place], rule, given, wired.names[place])
            powers.append(power)
        return parts, powers[-1]


def describe(make: Callable[[int], Module], width: int, step: int, shape: Shape) -> Family:
    """`make` takes the multiples of `step`. A `NotCoveredError` says why there is none."""
    unit = width * math.ceil(_LEAST_UNIT / width)
    while unit >= 2 * _LEAST_UNIT and unit % (2 * step) == 0:
        unit //= 2
    unit = min(unit, step * math.ceil(_MOST_UNIT / step))
    own = width if width <= _MOST_CHECKED_WIDTH else 8 * unit
    checks = {own: _converted(make, own, shape)}  # It comes first, since most modules fail here.
    size = sum(s.weights.values.size for s in checks[own].measured.layers if s.weights)
    if (factor := min(math.isqrt(_FEW_PARAMETERS // size), _MOST_CHECKED_WIDTH // own)) > 1:
        checks[factor * own] = _converted(make, factor * own, shape)
    widths = [each * unit for each in _FITTED]
    narrow, wide = (_converted(make, each, shape) for each in widths)
    if _skeleton(narrow) != _skeleton(wide):
        raise _undescribed(f"its layers at width {widths[0]:,} are not those at {widths[1]:,}.")
    pairs = zip(narrow.measured.layers.items(), wide.measured.layers.items(), strict=True)
    rules = tuple(_rule(widths, *zip(*pair, strict=True)) for pair in pairs)
    family = Family(wide.blueprint, rules, wide.inputs)
    _require_growth(wide.blueprint.wired, rules)
    for each, found in checks.items():
        if not _agrees(family, each, found, shape):
            raise _undescribed(f"at width {each:,} it does not follow the rule of other widths.")
    family.limit(width)  # It may refuse.
    return family


def _undescribed(reason: str) -> NotCoveredError:
    return NotCoveredError(f"Cannot describe the model at every width: {reason}")


def _converted(make: Callable[[int], Module], width: int, shape: Shape) -> Conversion:
    with borrowed(one_thread=True):
        (module, _), laws = drawn_laws(lambda: make(width))
    named = dict(module.named_parameters())
    known = {storage_of(named[name]): law for name, law in laws.items()}
    found = converted(module, shape, known=known)
    for step, errors in found.measured.errors.items():
        constants = [each for each in step.parameters.values() if each.values.any()]
        if any(errors) or any(known.get(each.storage) == ("gaussian", 0) for each in constants):
            raise _undescribed(f"the law of the parameters of {step.where} is not known.")
    return found


def _skeleton(found: Conversion) -> list[Any]:
    """All that may not change with the width."""
    parts: list[Any] = list(found.blueprint.wired.parts)
    for place, layer in enumerate(parts):
        if isinstance(layer, layers.Dense | layers.Conv):
            parts[place] = dataclasses.replace(
                layer._with_width(1), weight_variance=0, bias_variance=0
            )
        elif isinstance(layer, layers.Scale):
            parts[place] = layer.trainable
        elif isinstance(layer, layers.Nonlinearity):  # A custom one is a new object each time.
            parts[place] = str(layer.activation)
    return [parts, found.blueprint.wired.inputs]


def _rule(widths: list[int], steps: Any, parts: Any) -> _Affine | _Power | None:
    """From the same layer at the two `widths`."""

    def linear(values: list[int]) -> _Size:
        slope = Fraction(values[1] - values[0], widths[1] - widths[0])
        return _Size(slope, values[0] - slope * widths[0])

    def power(values: list[float], *sizes: _Size) -> _Power:
        if values[0] == values[1]:
            return _Power(values[0], sizes[0], 0.0)
        for size in (each for each in sizes if each.slope > 0 and values[0] * values[1] > 0):
            narrow, wide = map(size.at, widths)
            exponent = round(4 * math.log(values[1] / values[0], wide / narrow)) / 4
            if math.isclose(values[1] / values[0], (wide / narrow) ** exponent, rel_tol=_PRECISION):
                constant = values[1] / wide**exponent
                # A factor such as √2 is no fraction, and a near one would only distort it.
                return _Power(_tidy(constant) if steps[0].is_affine else constant, size, exponent)
        raise _undescribed(f"the scale of {steps[0].where} is not a power of the width.")

    width = _Size(Fraction(1))
    if isinstance(parts[0], layers.Scale):
        return power([each.factor for each in parts], width, linear([s.shape[-1] for s in steps]))
    if not steps[0].is_affine:
        return None
    ins = [step.weights.values[0].size for step in steps]
    outs = [step.weights.values[..., 0].size for step in steps]
    fans = linear(ins), width, linear(outs), linear(np.add(ins, outs).tolist())
    return _Affine(
        linear([step.shape[-1] for step in steps]),
        fans[0],
        power([each.weight_variance / n for each, n in zip(parts, ins, strict=True)], *fans),
        power([each.bias_variance for each in parts], *fans),
    )


def _tidy(value: float) -> float:
    """A simple fraction, if it is one but for the rounding of float32."""
    simple = float(Fraction(value).limit_denominator(1000))
    return simple if math.isclose(value, simple, rel_tol=2e-6) else value


def _require_growth(wired: layers.Wired, rules: tuple[Any, ...]) -> None:
    """A sum over a fixed number of random terms does not become Gaussian."""
    is_random, grows = [False], [False]
    for layer, rule, sources, name in zip(
        wired.parts, rules, wired.inputs, wired.names, strict=True
    ):
        is_affine = isinstance(rule, _Affine)
        if (is_affine and is_random[sources[0]] and rule.fan_in.slope <= 0) or (
            isinstance(layer, layers.Join) and len({grows[each] for each in sources}) > 1
        ):
            raise _undescribed(f"{name} reads a layer that does not widen.")
        is_random.append(is_affine or any(is_random[each] for each in sources))
        grows.append(rule.channels.slope > 0 if is_affine else grows[sources[0]])


def _agrees(family: Family, width: int, found: Conversion, shape: Shape) -> bool:
    """In its kernel, and in its sizes but for rounding."""
    x, nets = family.inputs(probe(shape).numpy()), (family.at(width), found.net)
    sizes = [
        [node.channels for node in nodes if isinstance(node.op, layers.Affine)]
        for nodes in (lower(net, x.shape[1:], keep_positions=True).nodes for net in nets)
    ]
    if len(sizes[0]) != len(sizes[1]) or np.ptp(sizes, axis=0).max() > 1:
        return False
    ours, theirs = (
        kernel_matrices(with_gaussian_laws(net), x, None, ("nngp",), SERIAL, None, True)[0]
        for net in nets
    )
    is_rounded = sizes[0] != sizes[1]
    return np.abs(ours - theirs).max() <= (2 / width if is_rounded else _PRECISION) * theirs.max()


def _leading_layer(layer: Any, rule: Any, given: list[float], name: str) -> tuple[Any, float]:
    """`layer` in the limit, and the power of its output, from the powers that it is `given`."""
    power = max(given)
    if isinstance(rule, _Affine):
        of_weights = power + (rule.weights.growth + bool(rule.fan_in.slope)) / 2
        of_biases = rule.biases.growth / 2
        if of_weights < of_biases:
            return dataclasses.replace(layer, weight_variance=0), of_biases
        if of_biases < of_weights:
            return dataclasses.replace(layer, bias_variance=0), of_weights
        return layer, of_weights
    if isinstance(rule, _Power):
        return layer, power + rule.growth
    if isinstance(layer, layers.Multiply):
        return layer, sum(given)
    if isinstance(layer, layers.Nonlinearity) and power and not layer.activation.slopes:
        if power == _ZERO:
            return layer, 0.0 if layer.activation(np.zeros(1)).any() else _ZERO
        return _asymptote(layer.activation, power, name)
    if isinstance(layer, layers.LayerNorm) and power != _ZERO:
        if power < 0 and layer.eps:
            raise _undescribed(f"the input of {name} vanishes, until its eps takes over.")
        return dataclasses.replace(layer, eps=0) if power else layer, 0.0
    if len(set(given) - {_ZERO}) > 1:
        raise _undescribed(f"the branches of {name} grow as different powers of the width.")
    return layer, power


def _asymptote(f: Activation, power: float, name: str) -> tuple[Any, float]:
    """What `f` does to a signal that grows or vanishes: it becomes two slopes, or a sign."""
    reach = 1e9 if power > 0 else 1e-9
    with np.errstate(all="ignore"):
        below, zero, above = f(np.array([-reach, 0, reach]))
    slopes = np.round([-below / reach, above / reach], 6).tolist()
    if slopes[1] and all(map(math.isfinite, slopes)) and (power > 0 or not zero):
        kinked = layers.Nonlinearity(activation("leaky_relu", slope=slopes[0] / slopes[1]))
        plain = {0.0: layers.Nonlinearity("relu"), slopes[1]: layers.Nonlinearity("identity")}
        return _scaled(plain.get(slopes[0], kinked), slopes[1]), power
    if power > 0 and above and above == -below == f(np.full(1, 2 * reach))[0]:
        return _scaled(layers.Nonlinearity("sign"), float(above)), 0.0
    raise _undescribed(
        f"the input of {name} {'grows' if power > 0 else 'vanishes'} with the width."
    )


def _scaled(layer: layers.Layer, factor: float) -> layers.Layer:
    return layer if factor == 1 else layers.Sequential(layer, layers.Scale(factor))
