"""Trains plain stacks in NumPy, many at once if they are small."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from widelimit._finite.sampling import affine
from widelimit._finite.sampling.stack import Stack
from widelimit._finite.training import runs
from widelimit._finite.training.descent import Descent
from widelimit._finite.training.runs import FinalState, InitialState, Predictions, Recorder, Trained
from widelimit._networks.graph import costs
from widelimit._networks.graph.forward import AffineParameters
from widelimit._support import tasks
from widelimit._support.checks import Array
from widelimit._support.memory import require_memory
from widelimit._support.parallel import Runner, checkpoint, spans

_ARRAYS_HELD = 4  # Each entry of a network has about this many temporary copies.
_PRODUCTS = 3  # In a step of a layer: its values, their gradient, and that of its weights.
_NETWORKS_AT_ONCE = 256  # At most, so that a small ensemble still makes several tasks.


@dataclasses.dataclass(frozen=True)
class Stacks:
    stack: Stack
    descent: Descent
    signs = 2  # Every law is symmetric, and negating the last layer leaves the NTK as it is.

    def nanoseconds(self, trained: bool) -> float:
        (rows, outputs), layers = self.descent.y.shape, self.stack.layers
        points, units = rows + len(self.descent.x_test), sum(each.channels for each in layers)
        smooth = 0 if self.stack.activation.slopes else costs.SMOOTH
        activation = units * (2 * costs.ENTRY + smooth)
        cost = points * activation + runs.linear_nanoseconds(self.descent)
        for index, each in enumerate(layers):
            cost += costs.product(points, each.fan_in, each.channels)
            cost += costs.product(points * outputs, each.channels, rows * outputs, variate=0)
            if index:
                cost += costs.product(points * outputs, each.channels, each.fan_in, variate=0)
        if not trained:
            return cost
        fan_ins = [min(rows, layers[0].fan_in), *(each.fan_in for each in layers[1:])]
        step = rows * activation + costs.NODE * len(layers) / self._at_once
        for fan_in, each in zip(fan_ins, layers, strict=True):
            step += _PRODUCTS * costs.product(rows, fan_in, each.channels, variate=0)
            step += costs.ENTRY * fan_in * each.channels / 4
        return 2 * cost + self.descent.steps * step

    @property
    def _entries(self) -> int:
        """Roughly, those that one network holds at a time."""
        order = self.descent.y.size
        points = order + len(self.descent.x_test) * self.descent.y.shape[1]
        units = sum(each.channels for each in self.stack.layers)
        return self.stack.size + points * (units + order) + self.descent.steps

    @property
    def _at_once(self) -> int:
        return min(max(1, 2 * affine.CACHED // self._entries), _NETWORKS_AT_ONCE)

    def require_room(self, runner: Runner) -> None:
        require_memory(
            8.0 * _ARRAYS_HELD * self._entries * runner.threads,
            "Training these networks",
            "Use fewer inputs or workers, or narrow the network.",
        )

    def records(
        self,
        recorder: Recorder,
        trained: bool,
        draws: int,
        stream: np.random.SeedSequence,
        runner: Runner,
    ) -> Iterator:
        batches = spans(draws, self._at_once)
        work = [(span.stop - span.start, stream.spawn(1)[0]) for span in batches]
        size = tasks.task_size(self._at_once * self.nanoseconds(trained), costs.NODE)
        run = functools.partial(self._run, recorder, trained)
        label = "Training" if trained else "Linearising"
        for records in runner.map(run, [work[span] for span in spans(len(work), size)], label):
            yield from records

    def _run(
        self, recorder: Recorder, trained: bool, work: list[tuple[int, np.random.SeedSequence]]
    ) -> list[Trained | Predictions]:
        records: list[Trained | Predictions] = []
        with np.errstate(all="ignore"):  # Networks that overflow are counted as diverged.
            for draws, stream in work:
                parameters = self.stack.draw(draws, np.random.default_rng(stream))
                start = self.start(parameters)
                if trained:
                    end = self.train(parameters, recorder.ceilings(start))
                    records.append(recorder.trained(start, end, self.signs))
                else:
                    records.append(recorder.untrained(start, self.signs))
        return records

    def start(self, parameters: list[AffineParameters]) -> InitialState:
        points = np.concatenate([self.descent.x, self.descent.x_test])
        passed, rows = self.stack.forward(parameters, points), len(self.descent.x)
        tangents = self.stack.tangent_kernels(parameters, passed, columns=rows, by_output=True)
        return InitialState(passed.outputs, tangents)

    def train(self, parameters: list[AffineParameters], ceilings: Array) -> FinalState:
        """Changes `parameters` in place."""
        x = self.descent.x.reshape(len(self.descent.x), -1)
        if x.shape[1] <= len(x):
            losses = self._descend(parameters, x, ceilings)
        else:  # The first weights move only within the span of the rows, so work in its basis.
            basis, triangle = np.linalg.qr(x.T)
            weights, biases = parameters[0]
            before = basis.T @ weights
            reduced = AffineParameters(before.copy(), biases)
            losses = self._descend([reduced, *parameters[1:]], triangle.T, ceilings)
            weights += basis @ (reduced.weights - before)
        tangents = self.stack.tangent_kernels(parameters, self.stack.forward(parameters, x))
        outputs = self.stack.forward(parameters, self.descent.x_test).outputs
        return FinalState(outputs, tangents, losses)

    def _descend(self, parameters: list[AffineParameters], x: Array, ceilings: Array) -> Array:
        descent, draws = self.descent, len(parameters[0].weights)
        losses, stopped = np.empty((draws, descent.steps + 1)), np.zeros(draws, bool)
        for step in range(descent.steps + 1):
            checkpoint()
            passed = self.stack.forward(parameters, x)
            residuals = passed.outputs - descent.y
            losses[:, step] = (residuals**2).mean(axis=(1, 2)) / 2
            stopped |= ~(losses[:, step] <= ceilings)
            if step == descent.steps or stopped.all():
                break
            residuals[stopped] = 0  # They stay as they are, and so within range if they still are.
            gradient = (residuals @ parameters[-1].weights[:, 0].mT)[:, :, None]
            self._update(parameters, -1, passed.features[-1], residuals)
            # `backward` has finished with a layer's weights when it yields that layer's δ.
            for index, delta in self.stack.backward(parameters, passed, gradient):
                self._update(parameters, index, passed.features[index], delta[:, :, 0])
        losses[stopped, 1:] = np.inf
        return losses

    def _update(
        self, parameters: list[AffineParameters], index: int, features: Array, delta: Array
    ) -> None:
        layer, (weights, biases) = self.stack.layers[index], parameters[index]
        weight_rate, bias_rate = layer.op._rates(layer.fan_in)
        if weight_rate:
            weights[:, 0] -= features.mT @ (self.descent.step_size * weight_rate * delta)
        if bias_rate:
            biases -= self.descent.step_size * bias_rate * delta.sum(axis=1, keepdims=True)
