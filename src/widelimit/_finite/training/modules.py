"""Trains PyTorch modules, one at a time.

The training rows are one batch and the tests another. Each keeps one set of dropout masks
throughout, as the limit's NTK assumes, so that a module is one function of its parameters.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from widelimit._finite.training import runs
from widelimit._finite.training.descent import Descent
from widelimit._finite.training.runs import FinalState, InitialState, Predictions, Recorder, Trained
from widelimit._networks.graph import costs
from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError
from widelimit._support.parallel import Runner, checkpoint
from widelimit._torch.running import calls, tangent
from widelimit._torch.running.calls import Build, Inputs, Module
from widelimit._torch.running.draws import measure_draws
from widelimit._torch.running.global_state import SEEDS, borrowed, import_torch, seed_generators
from widelimit._torch.running.jacobians import Jacobian, plan_for, trained_parameters

_PILOTS = 8  # Modules whose mean NTK stands for a model's.
_ALONE = 3  # A row costs this many times more on its own than in a batch.
_OPERATION = 0.05  # Nanoseconds for a floating-point operation.
_PART = 3.5e4  # The interpreter's nanoseconds in a step, for each submodule or parameter.
_BLOCK_STEPS = 6  # A block of gradients costs the interpreter as much as so many steps.


class _MaskedBatch(NamedTuple):
    x: Inputs
    seed: int

    def seeded(self) -> Inputs:
        """`x`, with the generators set so that the next pass draws this batch's masks."""
        seed_generators(self.seed)
        return self.x


class Architecture:
    """What is known of the modules that `build` draws."""

    def __init__(self, build: Build, x: Inputs) -> None:
        self.build = functools.partial(calls.materialised, build, x)
        with borrowed(one_thread=True), calls.explained("Differentiating the module"):
            seed_generators(0)
            self.plan = plan_for(module := self.build(), x)
            self.row_operations = calls.operations(module, x) / len(x)  # In a forward pass.
        self.parts = len([*module.modules(), *module.parameters()])

    def mean_tangent(self, x: Inputs) -> Array:
        """The NTK between all outputs, averaged over a few modules with fixed seeds."""
        tangent.require_room(self.plan, len(x), training=True)
        total = np.zeros((len(x) * self.plan.outputs,) * 2)
        with borrowed(one_thread=True):
            for seed in range(_PILOTS):
                seed_generators(seed)
                total += self.tangents(self.build(), [_MaskedBatch(x, seed + _PILOTS)]) / _PILOTS
        return total

    def tangents(self, module: Module, batches: list[_MaskedBatch]) -> Array:
        """The NTK between all outputs, at the rows of all `batches` against those of the first."""
        jacobians = [Jacobian(self.plan, module, each.seeded()) for each in batches]
        return tangent.tangent_kernel(jacobians, jacobians[0], by_output=True)


@dataclasses.dataclass(frozen=True)
class Modules:
    architecture: Architecture
    descent: Descent
    signs = 1  # A module's law need not be symmetric.

    def nanoseconds(self, trained: bool) -> float:
        known, descent = self.architecture, self.descent
        plan, rows = known.plan, len(descent.x)
        numbers = (rows + len(descent.x_test)) * plan.outputs
        overhead = _PART * known.parts
        row = 3 * _OPERATION * known.row_operations + 2 * costs.ENTRY * plan.activations
        gradient = row * (rows if plan.method == "together" else _ALONE)
        gradient += costs.ENTRY * plan.parameters
        gradient += 0 if plan.method == "vectorised" else overhead
        height, _ = tangent.block_shape(plan, rows, by_output=True)
        cost = numbers * gradient * math.ceil(rows / height) + 2 * _BLOCK_STEPS * overhead
        cost += costs.product(numbers, plan.parameters, descent.y.size)
        cost += runs.linear_nanoseconds(descent)
        step = overhead + rows * row + costs.ENTRY * plan.parameters / 2
        return 1.5 * cost + descent.steps * step if trained else cost

    def require_room(self, runner: Runner) -> None:
        rows, tests = len(self.descent.x), len(self.descent.x_test)
        tangent.require_room(self.architecture.plan, rows + tests, rows, training=True)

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
        self, recorder: Recorder, trained: bool, module: Module, x: Inputs
    ) -> Trained | Predictions:
        """Call it within `borrowed`. Training changes `module`."""
        seeds = import_torch().randint(SEEDS, (2,)).tolist()
        batches = list(map(_MaskedBatch, (x, self.descent.x_test), seeds))
        outputs = np.concatenate([calls.outputs_of(module, each.seeded()) for each in batches])
        start = InitialState(outputs[None], self.architecture.tangents(module, batches)[None])
        with np.errstate(all="ignore"):
            if not trained:
                return recorder.untrained(start, self.signs)
            end = self._train(module, batches, recorder.ceilings(start)[0])
            return recorder.trained(start, end, self.signs)

    def _train(self, module: Module, batches: list[_MaskedBatch], ceiling: float) -> FinalState:
        torch, descent, (rows, tests) = import_torch(), self.descent, batches
        parameters, y = list(trained_parameters(module).values()), torch.tensor(descent.y)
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
            kernel = tangent.own_kernel(self.architecture.plan, module, rows.seeded())
        except FloatRangeError:  # It was finite at the start, so training made it diverge.
            losses[:] = np.inf
            outputs, kernel = np.zeros((len(tests.x), y.shape[1])), np.zeros((len(y), len(y)))
        return FinalState(outputs[None], kernel[None], losses)
