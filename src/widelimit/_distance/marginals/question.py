"""One marginal question about one network, and the method that answers it."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from widelimit._distance.marginals.items import QUESTIONS
from widelimit._distance.marginals.levels import own_width
from widelimit._distance.marginals.measurement import Measurement
from widelimit._distance.marginals.modules import measure_model
from widelimit._distance.marginals.networks import measure_network
from widelimit._distance.one_input import row_distances
from widelimit._limit.kernels import kernel_diagonals
from widelimit._networks import MLP, Network, layers
from widelimit._networks.graph import as_mlp, check_network, is_gaussian, lower
from widelimit._networks.graph.default_biases import has_default_biases, with_biases_following
from widelimit._networks.graph.rescaling import next_fitting_width, with_width
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import NotCoveredError
from widelimit._support.estimate import Estimate
from widelimit._support.parallel import Runner
from widelimit._support.phrases import counted
from widelimit._torch import TorchModel

_MAX_EFFORT = 10_000


class Found(NamedTuple):
    estimate: Estimate
    measurement: Measurement | None = None  # None if the estimate is exact.


@dataclasses.dataclass(frozen=True)
class Question:
    """The checked arguments of `marginal_distance`."""

    net: Any
    x: Any
    of: str
    effort: float
    seed: int
    runner: Runner

    @classmethod
    def checked(
        cls, net: Any, x: Any, of: str, effort: float, seed: int, runner: Runner
    ) -> "Question":
        of = checks.one_of(of, "of", QUESTIONS)
        effort = checks.real(effort, "effort", above=0, below=_MAX_EFFORT)
        if not isinstance(net, TorchModel):
            check_network(net)
            x = checks.inputs(x)
            graph = lower(net, x.shape[1:])
            if not isinstance(graph.last.op, layers.Dense):
                raise NotCoveredError(
                    "The marginal distance needs a net that ends in a Dense layer, but it ends in "
                    f"{graph.last.where}. Add a Dense layer, or use empirical_distance."
                )
            if mlp := as_mlp(graph):
                net, x = mlp, x.reshape(len(x), -1)
        return cls(net, x, of, effort, seed, runner)

    @property
    def width(self) -> int:
        """That of the narrowest hidden layer."""
        if isinstance(self.net, TorchModel):
            return self.net.width
        return own_width(lower(self.net, self.x.shape[1:]))

    @property
    def has_width(self) -> bool:
        return lower(self.net, self.x.shape[1:]).last.input_is_random

    @property
    def has_default_biases(self) -> bool:
        return has_default_biases(lower(self.net, self.x.shape[1:]))

    def fitting(self, width: int) -> int:
        """The least width from this one up that the network can have."""
        if isinstance(self.net, TorchModel | MLP):
            return width
        return next_fitting_width(self.net, lower(self.net, self.x.shape[1:]), width)

    def at_width(self, width: int) -> "Question":
        """In a plain stack every hidden layer gets it. Otherwise the others keep proportion."""
        if isinstance(self.net, TorchModel):
            return dataclasses.replace(self, net=dataclasses.replace(self.net, width=width))
        graph = lower(self.net, self.x.shape[1:])
        if isinstance(self.net, MLP):
            net: Network = dataclasses.replace(self.net, hidden=(width,) * len(self.net.hidden))
        else:
            net = with_width(self.net, graph, width)
        return dataclasses.replace(self, net=with_biases_following(net, graph))

    def answer(self) -> Found:
        net, x, stream = self.net, self.x, np.random.SeedSequence(self.seed)
        options = self.of, self.effort, stream, self.runner
        if isinstance(net, TorchModel):
            measurement, sampled = measure_model(net, x, *options)
        else:
            graph = lower(net, x.shape[1:])
            if is_gaussian(graph) and not graph.last.input_is_random:
                return Found(
                    Estimate.exact(0.0, 0.0, "with no hidden layer the output is Gaussian")
                )
            if isinstance(net, MLP) and net.is_gaussian and self.of == "outputs":
                return _exact(net, x, self.runner)
            measurement, sampled = measure_network(net, graph, x, *options)
        if measurement is None:
            return Found(Estimate.exact(0.0, 0.0, f"the {self.of} do not vary"))
        measurement.warn_of_heavy_tails()
        if measurement.width != self.width:
            how = "with independent channels" if measurement.by_channel else "by the rate 1/width"
            sampled += f", then at width {self.width:,} {how}"
        return Found(measurement.at(self.width)._replace(method=f"sampled: {sampled}"), measurement)


def _exact(net: MLP, x: Array, runner: Runner) -> Found:
    net = dataclasses.replace(net, outputs=1)
    (variances,) = kernel_diagonals(net, x, ("nngp",), runner)
    if not (varying := variances > 0).any():
        return Found(Estimate.exact(0.0, 0.0, "the outputs do not vary"))
    deviations, count = np.sqrt(variances[varying]), int(varying.sum())
    value, error = (
        math.hypot(*(each / deviations)) / math.sqrt(count)
        for each in row_distances(net, x[varying], 2, runner)
    )
    method = f"quadrature over the law of the output's variance, on {counted(count, 'row')}"
    return Found(Estimate.exact(value, error, method))
