"""The operations at which two branches meet."""

from widelimit._networks.operation import Fixed, Signal, no_limit
from widelimit._support.errors import InputError

CORRELATED = (
    "its branches are correlated, so their kernels do not add. End the branch in a Dense or Conv "
    "layer."
)


class Add(Fixed):
    """The kernels of two signals add if they are independent and one of them has mean 0."""

    def _output(self, *inputs: Signal) -> Signal:
        first, second = inputs
        if not _independent(first, second) or not (first.centred or second.centred):
            raise no_limit(CORRELATED)
        return _merged(first, second)._replace(gaussian=first.gaussian and second.gaussian)


class Multiply(Fixed):
    """The kernels of two signals multiply if they are independent."""

    def _output(self, *inputs: Signal) -> Signal:
        first, second = inputs
        if not _independent(first, second) or not (first.alike or second.alike):
            raise no_limit(
                "its branches are not independent, so their kernels do not multiply. Give one of "
                "them a Dense or Conv layer of its own."
            )
        return _merged(first, second)._replace(centred=first.centred or second.centred)


class Join(Fixed):
    """Concatenates channels. The kernel is the mean of the two, weighted by their channels."""

    def _output(self, *inputs: Signal) -> Signal:
        first, second = inputs
        if first.positions != second.positions:
            raise InputError(
                f"its branches have the positions {first.positions} and {second.positions}. "
                "Make the two equal."
            )
        channels = first.channels + second.channels
        return _merged(first, second)._replace(channels=channels, alike=False)


def _independent(first: Signal, second: Signal) -> bool:
    """Raises unless the two can be combined entry by entry at any width."""
    if not first.sources or not second.sources:
        raise no_limit(
            "one of its branches is the raw inputs, whose width is fixed. Put a Dense or Conv "
            "layer first."
        )
    if first.shape != second.shape:
        raise InputError(
            f"it would have to turn shape {first.shape} into {second.shape} to combine its "
            "branches. Make the two equal."
        )
    return first.sources.isdisjoint(second.sources)


def _merged(first: Signal, second: Signal) -> Signal:
    return first._replace(
        gaussian=False,
        centred=first.centred and second.centred,
        alike=first.alike and second.alike,
        sources=first.sources | second.sources,
    )
