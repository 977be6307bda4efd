"""What is known of a model's structure, and what one run of its training showed."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple


class Settings(NamedTuple):
    """Of the optimiser that has a parameter."""

    is_sgd: bool = False
    eps: float = 0.0  # Adam's ε, or 0 for another optimiser.
    decay: float = 0.0  # Rate × weight decay, if that is the share of a weight that a step removes.
    has_penalty: bool = False  # Whether weight decay is added to a gradient that is normalised.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Anatomy:
    """The parts of a model, as names of parameters."""

    needs_rules: bool = False  # Whether the training makes tensors of its own, in float32.
    names: tuple[str, ...] = ()  # All that have a gradient, or are frozen.
    # Of every parameter, at the narrowest width. The loss does not depend on those not in `names`.
    sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    frozen: tuple[str, ...] = ()  # They require no gradient.
    widening: frozenset[str] = frozenset()
    square: frozenset[str] = frozenset()  # Both of their axes widen.
    readouts: tuple[str, ...] = ()
    small_readouts: tuple[str, ...] = ()  # They start smaller than muP's.
    bottlenecks: frozenset[str] = frozenset()  # Readouts that layers of a fixed size follow.
    # Whether the readouts' values are set to 0, so that the loss has one gradient at all widths.
    is_centred: bool = False
    scoring: frozenset[str] = frozenset()  # They act only through the scores of attention.
    # For each attention layer, what `runs.query_layer` found, and the parameters of its scores.
    queries: Mapping[str, tuple[str, int] | None] = dataclasses.field(default_factory=dict)
    projections: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)


class Run(NamedTuple):
    shares: dict[str, float]  # Σ |⟨∇L, ΔW⟩| over the steps.
    updates: dict[str, float]  # ‖ΔW‖ / ‖W‖
    gradients: dict[str, float]  # Their root mean square.
    activations: dict[tuple[str, str], float]  # The same, by the matrix before and their reader.
    gains: dict[tuple[str, bool], float]  # Of each matrix, by its name and whether it is looked up.
    places: dict[str, tuple[str, int]]  # Where a `Multiplier` on its product would go.
    heads: dict[str, int]  # The size of one, by attention layer.
    reaches: dict[str, float]  # The size of a score there, if its query and its key were aligned.
    # For each readout, ‖h‖ ‖∂L/∂h‖ of its features h: what moving them by their own size would do.
    leverages: dict[str, float]
    settings: dict[str, Settings]
