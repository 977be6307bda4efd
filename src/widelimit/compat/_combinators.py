"""The layers of stax that connect others."""

from widelimit._networks import layers
from widelimit._networks.mlp import MAX_DEPTH
from widelimit._support import checks
from widelimit.compat import _blocks
from widelimit.compat._functions import Triple, model_of, triple
from widelimit.compat._left_out import left_out


def serial(*layers: Triple) -> Triple:
    """Applies `layers` in order."""
    return triple(_blocks.Serial(tuple(model_of(each, "serial") for each in layers)))


def parallel(*layers: Triple) -> Triple:
    """Gives each of `layers` one of a list of inputs, as `FanOut` makes."""
    return triple(_blocks.Parallel(tuple(model_of(each, "parallel") for each in layers)))


def repeat(layer: Triple, n: int) -> Triple:
    """`n` copies of `layer` in series, each with parameters of its own."""
    count = checks.integer(n, "n", minimum=0, maximum=MAX_DEPTH)
    return triple(_blocks.Repeat((model_of(layer, "repeat"),) * count))


def FanOut(num: int) -> Triple:
    """Turns its input into a list of `num` copies."""
    return triple(_blocks.FanOut(checks.integer(num, "num", maximum=MAX_DEPTH)))


def FanInSum() -> Triple:
    """The sum of a list of inputs."""
    return triple(_blocks.FanIn("FanInSum", layers.Add()))


def FanInProd() -> Triple:
    """The product of a list of inputs, entry by entry."""
    return triple(_blocks.FanIn("FanInProd", layers.Multiply()))


def FanInConcat(axis: int = -1) -> Triple:
    """Concatenates a list of inputs. `axis` must be that of the channels."""
    if axis == 0 or axis < -1:
        raise left_out(f"FanInConcat(axis={axis})", "Only the channels can be joined.")
    axes = {"axis": (axis, slice(-1, None))}
    return triple(_blocks.FanIn("FanInConcat", layers.Join(), axes=axes))
