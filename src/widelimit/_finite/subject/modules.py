"""The subject that is a family of PyTorch modules."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from widelimit._finite.families.kernel import sampled_covariances
from widelimit._finite.families.widths import buildable_width
from widelimit._finite.subject.networks import NetworkSubject, Subject, Value, network_subject
from widelimit._networks import Network
from widelimit._networks.graph.patterns import affine_nodes
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit._torch import TorchModel
from widelimit._torch.running.model import CheckedModel

if TYPE_CHECKING:
    from widelimit._torch.reading.family import Family


@dataclasses.dataclass(frozen=True, eq=False)
class ModuleSubject(Subject):
    """A `TorchModel`. Where its modules convert, it also knows the networks that they are."""

    net: TorchModel
    # What other widths and rows share: the family, or the reason why there is none.
    _shared: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def family(self) -> "Family | None":
        if not self._shared:
            try:
                family = self.net._family(self.x)
                self._as_network(family, family.at(self.width))  # It may end in positions.
                self._shared["family"] = family
            except InputError as reason:
                self._shared["refusal"] = str(reason)
        return self._shared.get("family")

    @property
    def refusal(self) -> str | None:
        return None if self.family else self._shared["refusal"]

    @functools.cached_property
    def described(self) -> NetworkSubject | None:
        """The network that the modules of this width are draws of."""
        return self._as_network(self.family, self.family.at(self.width)) if self.family else None

    @functools.cached_property
    def limit(self) -> NetworkSubject | None:
        if not self.family:
            return None
        return self.steady or self._as_network(self.family, self.family.limit(self.width))

    @functools.cached_property
    def steady(self) -> NetworkSubject | None:
        is_steady = self.family and self.family.at(self.width) == self.family.limit(self.width)
        return self.described if is_steady else None

    def once(self, compute: Callable[[], Value], *key: Hashable) -> Value:
        """Kept for this width and these rows."""
        kept = vars(self).setdefault("_kept", {})
        if key not in kept:
            kept[key] = compute()
        return kept[key]

    @property
    def widens_as_steady(self) -> bool:
        wider = self.at_width(3 * self.width).steady
        if not self.steady or not wider or self.steady.width != self.width:
            return False
        ours, theirs = (
            affine_nodes(each.graph) for each in (self.steady.at_width(wider.width or 1), wider)
        )
        return wider.width == 3 * self.width and all(
            a.channels == b.channels
            and math.isclose(a.op.weight_variance, b.op.weight_variance, rel_tol=1e-5)
            for a, b in zip(ours, theirs, strict=True)
        )

    def _as_network(self, family: "Family", net: Network) -> NetworkSubject:
        x = family.inputs(self.x.astype(float))
        return network_subject(family.with_factors_folded(net), x, self.runner)

    def fitting_width(self, width: int) -> int:
        return buildable_width(self._checked, width, may_have_heads=not self.family)

    @property
    def width(self) -> int:
        return self.net.width

    @functools.cached_property
    def _checked(self) -> CheckedModel:
        return CheckedModel(self.net, self.x)

    @property
    def outputs(self) -> int:
        return self._checked.outputs

    def at_width(self, width: int) -> Self:
        """A description also holds between the widths that `make` takes, where searches go."""
        step = self.net.multiple_of
        step = None if step and width % step and self.family else step
        return dataclasses.replace(
            self, net=dataclasses.replace(self.net, width=width, multiple_of=step)
        )

    def with_tests(self, x_test: ArrayLike) -> tuple[Self, NDArray[Any]]:
        x, tests = self._checked.x, self.net._rows(x_test)
        # Indices must stay integers and features must be floats, but nothing is rounded.
        with np.errstate(invalid="ignore"):
            alike = tests.astype(x.dtype)
        subject = self if x.dtype == self.x.dtype else dataclasses.replace(self, x=x)
        return subject, alike if (alike == tests).all() else tests

    @property
    def module_maker(self) -> Callable[[], Any]:
        return self._checked.build_trainable

    def draw(self, what: str, draws: int, stream: np.random.SeedSequence) -> Array:
        model = self._checked
        if what == "nngp":
            return sampled_covariances(model, draws, stream, self.runner)
        sampler = model.sample_outputs if what == "outputs" else model.sample_tangents
        return sampler(draws, stream, self.runner)
