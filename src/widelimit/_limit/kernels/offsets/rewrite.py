"""Finds the steps that can go one offset at a time, and turns them into instructions."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from widelimit._limit.kernels.offsets import geometry
from widelimit._limit.kernels.offsets.rule import ByOffsets
from widelimit._limit.kernels.offsets.stage import INSTRUCTION, Op, Stage
from widelimit._limit.kernels.rule import KernelRule, Step
from widelimit._limit.kernels.rules.activation import Activate
from widelimit._limit.kernels.rules.affine import AffineMap
from widelimit._limit.kernels.rules.pointwise import Normalise
from widelimit._limit.kernels.rules.spatial import KeepSamePositions, PatchMean, Pool, Window
from widelimit._limit.kernels.rules.sums import AddKernels
from widelimit._limit.kernels.source import Source
from widelimit._networks.activations.homogeneous import Homogeneous
from widelimit._networks.activations.rows import Form, row_form
from widelimit._networks.activations.tile import ROUNDING
from widelimit._networks.graph import Graph
from widelimit._networks.windows import PADDED
from widelimit._support.errors import NotCoveredError

# Beyond this many channels for each layer, BLAS wins more on the inputs than slabs do afterwards.
_CHANNELS_PER_LAYER = 8
_OFFSETS_PER_INVERSE = 16  # Fewer would not repay the laying out of inverse deviations.
_MOST_PAIRED = 2**32  # Positions. Two images would then take ten seconds for each layer.


def by_offsets(steps: Sequence[Step]) -> list[Step] | None:
    """The steps with one in place of all that have positions, or None if that cannot be done."""
    source, readers = steps[0].rule, Graph(tuple(steps)).readers
    last_paired = max((place for place, step in enumerate(steps) if step.rule.all_pairs), default=0)
    ends = (i for i in range(last_paired, len(steps)) if _leaves_one_position(steps[i].rule))
    end = next(ends, None)
    if end is None or type(source) is not Source or not _suits(steps[: end + 1]):
        return None
    cuts = [0, *(place for place in range(end) if isinstance(steps[place].rule, Pool)), end]
    if any(max(readers[place], default=math.inf) > cut for cut in cuts for place in range(cut)):
        return None  # A branch goes round a pooling.
    parts = tuple(_shifted(steps[: stop + 1], start) for start, stop in itertools.pairwise(cuts))
    try:
        stages = tuple(_stages(parts))
    except NotCoveredError:
        return None
    if any(stage.offsets * stage.size > _MOST_PAIRED for stage in stages):
        return None
    rule = ByOffsets(source.shape, source.tangent, parts, stages, where=steps[end].rule.where)
    return [Step(rule, ()), *_shifted(steps, end)[1:]]


def _leaves_one_position(rule: KernelRule) -> bool:
    return isinstance(rule, Window) and all(len(taps) == 1 for taps in rule.taps)


def _shifted(steps: Sequence[Step], start: int) -> tuple[Step, ...]:
    rest = (Step(rule, tuple(each - start for each in read)) for rule, read in steps[start + 1 :])
    return Step(steps[start].rule, ()), *rest


def _op(rule: KernelRule) -> Op | None:
    match rule:
        case Window():
            return Op.WINDOW
        case AffineMap():
            return Op.AFFINE
        case AddKernels():
            return Op.ADD
        case Normalise() | KeepSamePositions():
            return Op.SCALE
        case Activate() if row_form(rule.activation):
            return Op.ACTIVATE
    return None


def _suits(steps: Sequence[Step]) -> bool:
    """Slabs find gaps by subtraction. So does every convolution, but Dense layers do better."""
    rules = [rule for rule, _ in steps[1:]]
    layers = sum(isinstance(rule, Activate) for rule in rules)
    convolutions = sum(isinstance(rule, PatchMean) for rule in rules[:-1])
    return (
        all(_op(rule) is not None for rule in rules)
        and layers <= convolutions
        and steps[0].rule.shape[-1] <= _CHANNELS_PER_LAYER * layers
    )


def _stages(parts: Sequence[Sequence[Step]]) -> Iterator[Stage]:
    source = parts[0][0].rule
    shapes = [source.shape[:-1], *(tuple(map(len, part[0].rule.taps)) for part in parts[1:])]
    axes = [
        geometry.axis_links(parts, lengths, axis)
        for axis, lengths in enumerate(zip(*shapes, strict=True))
    ]
    affine = [rule for part in parts for rule, _ in part if isinstance(rule, AffineMap)]
    stand_ins = source.tangent and not all(a.adds_own_kernel or a.bias_variance for a in affine)
    activations = [r.activation for part in parts for r, _ in part if isinstance(r, Activate)]
    smooth = not all(isinstance(f, Homogeneous) for f in activations) or None
    for index, steps in enumerate(parts):
        columns = axes[-1][index]
        leading = [[links[index][place] for links in axes[:-1]] for place in range(len(steps))]
        rows = geometry.merged(leading)
        instructions = _instructions(steps, rows, columns, source.tangent, stand_ins)
        sums = np.count_nonzero(instructions["op"] == Op.ADD)
        # Along each axis, the slots of offset 0 come first: one for each new position.
        positions = np.indices([len(taps) for taps in steps[-1].rule.taps])
        slots = [links[index][-1].reach for links in axes]
        yield Stage(
            instructions,
            geometry.as_runs(rows),
            geometry.as_runs(columns),
            registers=int(instructions["target"].max()) + 1,
            size=int(instructions["size"].max()),
            width=int(instructions["width"].max()),
            pooled=(int(rows[-1].reach), int(columns[-1].reach)),
            diagonal=np.ravel_multi_index(tuple(positions), slots).ravel(),
            # The errors of a skip connection add up like a random walk.
            rounding=ROUNDING * math.sqrt(1 + sums / 4),
            smooth=smooth,
        )


def _instructions(
    steps: Sequence[Step],
    rows: Sequence[geometry.Links],
    columns: Sequence[geometry.Links],
    tangent: bool,
    stand_ins: bool,
) -> np.ndarray:
    registers = Graph(tuple(steps)).registers(lambda step: not isinstance(step.rule, Window))
    found: list[tuple] = []
    first_field, first_factor = 0, 2
    offsets = len(rows[0].partners) * len(columns[0].partners)
    many_offsets = offsets >= _OFFSETS_PER_INVERSE

    def emit(
        op: Op, target: int, source: int = 0, fields: int = 0, form: tuple = (0, (0, 0))
    ) -> None:
        nonlocal first_field, first_factor
        width = columns[place].partners.shape[1]
        size = rows[place].partners.shape[1] * width
        factors = {Op.ADD: 2, Op.AFFINE: 2 + 2 * tangent}.get(op, 0)
        shape = width, columns[place].reach, size
        tables = first_field, fields, first_factor, factors
        found.append((op, place, place, target, source, *shape, *tables, *form))
        first_field, first_factor = first_field + fields * size, first_factor + factors

    for place, (rule, inputs) in enumerate(steps):
        target, op = registers[place], _op(rule)
        if isinstance(rule, Source):
            emit(Op.SOURCE, target, fields=rule.shape[-1])
        elif not inputs:
            emit(Op.LOAD, target)
            emit(Op.SCALE, target, fields=1 + tangent)
        elif place == len(steps) - 1:
            emit(Op.POOL, registers[inputs[0]])
        elif op == Op.WINDOW:
            emit(op, target, registers[inputs[0]])
        else:  # It works in place, so on a copy if its input has another use.
            if target != registers[inputs[0]]:
                emit(Op.COPY, target, registers[inputs[0]])
            if op == Op.ACTIVATE and (form := row_form(rule.activation)):
                is_relu = form.constants[0] == 0  # That is its `linear_share`.
                second_field = stand_ins if tangent else many_offsets and is_relu
                count = {Form.HOMOGENEOUS: 1 + second_field, Form.SIGN: 2 + tangent}
                emit(op, target, fields=count.get(form.form, 4 + tangent), form=form[:2])
            elif op is not None and not isinstance(rule, KeepSamePositions):
                emit(op, target, registers[inputs[-1]], fields=int(op == Op.SCALE))
    instructions = np.array(found, INSTRUCTION)
    return instructions if tangent else _with_rectifiers(instructions, steps)


def _with_rectifiers(found: np.ndarray, steps: Sequence[Step]) -> np.ndarray:
    """A homogeneous activation takes over the affine layer before it, and the window before that.

    Without an affine layer, it gets the first two factors, which are 1 and 0.
    """
    kept: list[np.void] = []
    for each in found:
        if each["op"] == Op.ACTIVATE and each["form"] == Form.HOMOGENEOUS:
            each["op"], each["first_factor"], each["factors"] = Op.RECTIFY, 0, 2
            if kept[-1]["op"] == Op.AFFINE and kept[-1]["target"] == each["target"]:
                each["first_factor"] = kept.pop()["first_factor"]
            last = kept[-1]
            is_window = last["op"] == Op.WINDOW and last["target"] == each["target"]
            if is_window and _reads_neighbours(steps[last["step"]].rule, last["source_width"]):
                each["row_step"], each["source"] = last["step"], kept.pop()["source"]
        kept.append(each)
    return np.array(kept)


def _reads_neighbours(window: Window, width: int) -> bool:
    """Whether along the last axis it has the size 3, the stride 1 and a padding of one zero."""
    usual = np.arange(width)[:, None] + [-1, 0, 1]
    usual[0, 0] = usual[-1, -1] = PADDED
    return np.array_equal(window.taps[-1], usual)
