"""Trains PyTorch modules, one at a time.

The training rows are one batch and the tests another. Each keeps one set of dropout masks
throughout, as the limit's NTK assumes, so that a module is one function of its parameters.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from widelimit._finite.training.descent import Descent
from widelimit._finite.training.runs import (
    BLOW_UP,
    End,
    Ensemble,
    Predictions,
    Recorder,
    Start,
    Trained,
    linear_nanoseconds,
)
from widelimit._networks.graph import costs
from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError
from widelimit._support.memory import require_memory
from widelimit._support.parallel import Runner, checkpoint, spans
from widelimit._torch.running import calls, jacobians, tangent
from widelimit._torch.running.draws import measure_draws
from widelimit._torch.running.global_state import SEEDS, borrowed, import_torch, seed_generators

_PILOTS = 8
_ALONE = 3  # A row costs this many times more on its own than in a batch.
# Nanoseconds: for one floating-point operation, for the interpreter's share of each submodule or
# parameter in a step, and for how many steps' worth of that share a block of gradients counts.
_OPERATION, _PART, _BLOCK_STEPS = 0.05, 3.5e4, 6


@dataclasses.dataclass(frozen=True)
class Architecture:
    """What is known of the modules that `build` draws from the global generators."""

    build: Callable[[], Any]
    plan: jacobians.Plan
    row_operations: float  # In a forward pass, for each row.
    parts: int

    @classmethod
    def of(cls, build: Callable[[], Any], x: NDArray[Any]) -> "Architecture":
        with borrowed(one_thread=True), calls.explained("Differentiating the module"):
            build, module = tangent.materialising(build, x)
            plan = jacobians.plan_for(module, x)
            operations = calls.operations(module, x)
        parts = len([*module.modules(), *module.parameters()])
        return cls(build, plan, operations / len(x), parts)

    def mean_tangent(self, x: NDArray[Any]) -> Array:
        """The NTK between all outputs, averaged over a few modules with fixed seeds."""
        order = len(x) * self.plan.outputs
        self.require_room(order, order)
        total = np.zeros((order, order))
        with borrowed(one_thread=True):
            for seed in range(_PILOTS):
                seed_generators(seed)
                total += self.tangents(self.build(), [_Batch(x, seed + _PILOTS)]) / _PILOTS
        return total

    def require_room(self, points: int, columns: int) -> None:
        """For an NTK between so many numbers."""
        plan = self.plan
        gradients = 2 * min(self._height * plan.outputs, points) + 3
        entries = gradients * plan.parameters + 2 * points * plan.activations // plan.outputs
        require_memory(
            8.0 * (entries + 4 * points * columns),
            "The module's NTK",
            "Use fewer inputs or outputs, or a narrower module.",
        )

    @property
    def _height(self) -> int:
        """The rows in a block of gradients."""
        return max(1, tangent.BLOCK_ENTRIES // max(1, self.plan.outputs * self.plan.parameters))

    def tangents(self, module: Any, batches: list["_Batch"]) -> Array:
        """The NTK between all outputs, at the rows of all `batches` against those of the first."""
        plan, rows = self.plan, len(batches[0].x)
        kernels = [np.zeros((len(each.x), plan.outputs, rows, plan.outputs)) for each in batches]

        def block(jacobian: jacobians.Jacobian, span: slice) -> Any:
            shape, torch = (span.stop - span.start, plan.outputs, plan.parameters), import_torch()
            gradients = torch.empty(shape, dtype=torch.float64)
            jacobian(span, slice(0, plan.outputs), gradients)
            return gradients.flatten(0, 1)

        with calls.explained("Differentiating the module"):
            sides = [plan.jacobian(module, each.seeded()) for each in batches if plan.parameters]
            for columns in spans(rows, self._height) if sides else ():
                right = block(sides[0], columns)
                for side, kernel in zip(sides, kernels, strict=True):
                    for span in spans(len(kernel), self._height):
                        left = right if side is sides[0] and span == columns else block(side, span)
                        target = kernel[span, :, columns]
                        target[...] = (left @ right.T).numpy().reshape(target.shape)
        return np.concatenate(kernels).reshape(-1, rows * plan.outputs)


@dataclasses.dataclass(frozen=True)
class _Batch:
    x: NDArray[Any]
    seed: int

    def seeded(self) -> NDArray[Any]:
        """`x`, with the generators set so that the next pass draws this batch's masks."""
        seed_generators(self.seed)
        return self.x


@dataclasses.dataclass(frozen=True)
class Modules(Ensemble):
    architecture: Architecture
    descent: Descent

    def nanoseconds(self, trained: bool) -> float:
        known, descent = self.architecture, self.descent
        plan, rows = known.plan, len(descent.x)
        numbers = (rows + len(descent.x_test)) * plan.outputs
        overhead = _PART * known.parts
        row = 3 * _OPERATION * known.row_operations + 2 * costs.ENTRY * plan.activations
        gradient = row * (rows if plan.method == "together" else _ALONE)
        gradient += costs.ENTRY * plan.parameters
        gradient += overhead * (plan.method != "vectorised")
        cost = numbers * gradient * math.ceil(rows / known._height) + 2 * _BLOCK_STEPS * overhead
        cost += costs.product(numbers, plan.parameters, descent.y.size)
        cost += linear_nanoseconds(descent)
        step = overhead + rows * row + costs.ENTRY * plan.parameters / 2
        return 1.5 * cost + descent.steps * step if trained else cost

    def require_room(self, runner: Runner) -> None:
        points = (len(self.descent.x) + len(self.descent.x_test)) * self.descent.y.shape[1]
        self.architecture.require_room(points, self.descent.y.size)

    def records(
        self,
        recorder: Recorder,
        trained: bool,
        draws: int,
        stream: np.random.SeedSequence,
        runner: Runner,
    ) -> Iterator:
        record = functools.partial(self.record, recorder, trained)
        return measure_draws(self.architecture.build, record, self.descent.x, draws, stream, runner)

    def record(
        self, recorder: Recorder, trained: bool, module: Any, x: NDArray[Any]
    ) -> Trained | Predictions:
        """Call it within `borrowed`. Training changes `module`."""
        torch = import_torch()
        seeds = torch.randint(SEEDS, (2,)).tolist()
        batches = [_Batch(*each) for each in zip((x, self.descent.x_test), seeds, strict=True)]
        outputs = np.concatenate([calls.outputs_of(module, each.seeded()) for each in batches])
        start = Start(outputs[None], self.architecture.tangents(module, batches)[None])
        with np.errstate(all="ignore"):
            if not trained:
                return recorder.untrained(start, self.signs)
            first = np.mean((outputs[: len(x)] - self.descent.y) ** 2) / 2
            end = self._train(module, batches, BLOW_UP * float(recorder.loss_scale(first)))
            end.losses[0, 0] = first
            return recorder.trained(start, end, self.signs)

    def _train(self, module: Any, batches: list[_Batch], ceiling: float) -> End:
        torch, descent, (rows, tests) = import_torch(), self.descent, batches
        parameters, y = list(jacobians.trained(module).values()), torch.tensor(descent.y)
        losses = np.full((1, descent.steps + 1), np.inf)
        try:
            for step in range(descent.steps + 1):
                checkpoint()
                loss = (calls.run(module, rows.seeded()) - y).square().mean() / 2
                losses[0, step] = loss.item()
                if not losses[0, step] <= ceiling:
                    raise FloatRangeError("The loss blew up.")
                if step < descent.steps and loss.requires_grad:
                    with calls.explained("Differentiating the module"):
                        gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
                    with torch.no_grad():
                        for parameter, gradient in zip(parameters, gradients, strict=True):
                            if gradient is not None:
                                parameter.sub_(gradient, alpha=descent.learning_rate)
            outputs = calls.outputs_of(module, tests.seeded())
            kernel = tangent.tangent_kernel(self.architecture.plan, module, rows.seeded())
        except FloatRangeError:  # It was finite at the start, so training made it diverge.
            losses[:] = np.inf
            outputs, kernel = np.zeros((len(tests.x), y.shape[1])), np.zeros((len(y), len(y)))
        return End(outputs[None], kernel[None], losses)
