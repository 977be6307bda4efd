"""What slabs need to know of each image, from the layers' own rules for the diagonal."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from widelimit._limit.kernels.diagonal import Diagonal, DiagonalPass, Wide
from widelimit._limit.kernels.offsets.stage import Side, Stage
from widelimit._limit.kernels.rule import Step, Tables
from widelimit._limit.kernels.rules.activation import Activate, exact_zeros
from widelimit._limit.kernels.rules.affine import AffineMap
from widelimit._limit.kernels.rules.merge import AddKernels
from widelimit._limit.kernels.rules.norm import Normalise
from widelimit._limit.kernels.rules.spatial import PatchMean
from widelimit._networks.activations.homogeneous import Homogeneous
from widelimit._networks.activations.rows import row_form
from widelimit._networks.graph import Graph
from widelimit._support.checks import Array
from widelimit._support.floats import ratio

_FAINTEST = 1e-145  # Of a deviation over its image's unit. Below it, covariances lose digits.


class Scaled(NamedTuple):
    """A step's diagonal, and each image's unit. A slab is divided by the units of both images."""

    moments: Wide
    unit: Wide

    @classmethod
    def of(cls, moments: Wide) -> "Scaled":
        """Units near the largest deviations. As powers of two, they change without rounding."""
        largest = moments[0].max(axis=0)
        return cls(moments, np.ldexp(np.sign(largest), np.frexp(largest)[1] // 2))

    @property
    def deviation(self) -> Wide:
        deviation = ratio(np.sqrt(self.moments[0]), self.unit)
        return deviation * (deviation > _FAINTEST)


def input_fields(x: Array, moments: Wide) -> tuple[Scaled, list[Wide]]:
    """One field for each channel, whose products add up to the first slab."""
    channels = x.shape[-1]
    unit = Scaled.of(moments * channels).unit
    fields = ratio(x.reshape(len(x), -1, channels).T, unit)
    return Scaled(moments, unit / np.sqrt(np.longdouble(channels))), list(fields)


def stage_tables(
    state: DiagonalPass, steps: Sequence[Step], stage: Stage, first: Scaled, fields: list[Wide]
) -> tuple[Scaled, Side]:
    """Takes the diagonal up to the stage's last window. `fields` are those of its first step."""
    fields = fields.copy()
    factors: list[Wide] = []
    field_counts = dict(stage.instructions[["step", "fields"]].tolist())

    def apply(place: int, *inputs: Scaled) -> Scaled:
        rule, old = steps[place].rule, inputs[0]
        if place == len(steps) - 1:
            return old
        moments, tables = rule.update_diagonal(state, *(Diagonal(each.moments) for each in inputs))
        state.watch_range(moments, rule.where)
        new = Scaled.of(moments)
        match rule:
            case PatchMean(divisor=divisor):  # Slabs take the sum, and the unit makes it a mean.
                root = np.sqrt(np.max(divisor), dtype=np.longdouble)
                return Scaled(moments, np.sign(new.unit) * old.unit / root)
            case AffineMap(weight_variance=w, bias_variance=b, gains=gains):
                roots = np.sqrt(np.array([(w, b), gains], np.longdouble))
                for weights, biases in roots[: len(moments)]:
                    factors.extend(ratio(each, new.unit) for each in (weights * old.unit, biases))
            case AddKernels(weights=shares):
                for share, each in zip(shares, inputs, strict=True):
                    factors.append(ratio(math.sqrt(share) * each.unit, new.unit))
            case Normalise():
                fields.append(ratio(new.deviation, old.deviation))
            case Activate(activation=Homogeneous(symmetric_lipschitz=gain)):
                at_zero, at_kink = exact_zeros(tables)
                both = np.broadcast_arrays(old.deviation * (1 - at_zero), at_kink)
                fields.extend(both[: field_counts[place]])
                return Scaled(moments, old.unit * gain)
            case Activate():
                fields.extend(_activation_fields(rule, tables, old, new))
            case _:
                return old
        return new

    last = Graph(tuple(steps)).walk(first, apply)
    stacked = np.concatenate(fields).astype(float, order="C")
    return last, Side(stacked, np.array(factors, float).reshape(-1, len(first.unit)))


def _activation_fields(rule: Activate, tables: Tables, old: Scaled, new: Scaled) -> list[Any]:
    form = row_form(rule.activation)
    assert form is not None
    factor, own = form.fields(tables[0])
    inverse, factor = ratio(1.0, old.deviation), factor * new.deviation
    at_zero, at_kink = exact_zeros(tables)
    for_tangent = [inverse * factor * at_kink] * (len(old.moments) - 1)
    return [inverse * (1 - at_zero), factor, *for_tangent, *own]
