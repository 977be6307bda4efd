"""The door: it checks the arguments, chooses the widths, and goes wider where it must."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from widelimit._networks.affine import MAX_WIDTH
from widelimit._studies.scaling.advice import advise
from widelimit._studies.scaling.exponents import Diagnosis
from widelimit._studies.scaling.recipe import Recipe, Training
from widelimit._studies.scaling.records import Anatomy, Run
from widelimit._studies.scaling.results import ScalingCheck, summarise
from widelimit._support import checks
from widelimit._support.errors import InputError, ResourceError
from widelimit._support.progress import progress_bar
from widelimit._support.streams import Seed, whole_seed
from widelimit._torch import TorchModel
from widelimit._torch.running import calls
from widelimit._torch.running.calls import Module, Tensor
from widelimit._torch.running.global_state import SEEDS, borrowed, import_torch, seed_generators
from widelimit._torch.running.model import require_separate

if TYPE_CHECKING:
    from widelimit._studies.scaling.runs import Trainer

_LEAST_WIDTH = 32  # Narrower models are far from any power of the width.
# For each width of a rough measurement; a thorough one has twice as many. Wide models vary less.
_SEEDS = 3, 2, 2, 1
_FURTHER_WIDTHS = 2
_MOST_PARAMETERS = 3e7  # Of a model that is added unasked, which then takes about a minute.
_MOST_STEPS = 1000


def check_scaling(
    model: TorchModel,
    batches: Iterable[Any],
    *,
    loss: Callable[[Module, Any], Tensor],
    optimizer: Callable[[Module, int], Any],
    step: Callable[[Module, Any, Any], object] | None = None,
    widths: Iterable[int] | None = None,
    steps: int = 3,
    rng: Seed = None,
    progress: bool = False,
) -> ScalingCheck:
    """Which limit a model's training has as it widens, and what to change to make it muP.

    It takes a few steps of your own training at several widths, in float64. For each parameter it
    fits the exponent of its share of the progress, Σ |⟨∇L, ΔW⟩|, which is 0 in a sound recipe.

    Parameters
    ----------
    model
        A `TorchModel`. Its width is the base: the one at which the learning rates were tuned.
    batches
        Any iterable, which is cycled. A batch may be anything that `loss` takes.
    loss
        ``loss(module, batch)`` returns one number, as a tensor.
    optimizer
        ``optimizer(module, width)`` returns an optimiser, or a list of optimisers and schedulers.
    step
        ``step(module, optimizer, batch)`` takes the place of the backward pass and the optimisers'
        steps, as for clipping. It gets what `optimizer` returned, and gradients that are cleared.
    widths
        At least two. By default four that double, and up to two more if these do not decide.
    steps
        How many to take at each width.
    rng, progress
        A seed or a NumPy generator, and whether to show a progress bar.
    """
    if not isinstance(model, TorchModel):
        raise InputError(
            "model must be a TorchModel, such as TorchModel(make, width=64), since it is built at "
            f"several widths; got a {type(model).__name__}."
        )
    for name, function in {"loss": loss, "optimizer": optimizer, "step": step or loss}.items():
        if not callable(function):
            raise InputError(f"{name} must be a function; got a {type(function).__name__}.")
    steps, seed = checks.integer(steps, "steps", maximum=_MOST_STEPS), whole_seed(rng)
    given = None if widths is None else _checked_widths(widths)
    with borrowed(one_thread=True):
        seed_generators(seed % SEEDS)
        training = Training(model, loss, optimizer, step)
        study = _Study(training, _first(batches, steps), given, seed, progress)
        found = study.measure(Recipe(base=model.width), is_thorough=True)
        recipe = None if found.is_mup else advise(found, model.width, study.measure)
    return summarise(found, training, recipe, steps, study.layers)


def _checked_widths(widths: Iterable[int]) -> list[int]:
    listed = checks.at_most(widths, "widths", 100) if np.iterable(widths) else [widths]
    found = sorted({checks.integer(each, "widths", maximum=MAX_WIDTH) for each in listed})
    if len(found) < 2 or found[-1] < 2 * found[0]:
        raise InputError("widths must span a factor of two or more, as [64, 128, 256] does.")
    return found


def _first(batches: Iterable[Any], steps: int) -> list[Any]:
    if isinstance(batches, Mapping) or not np.iterable(batches):
        raise InputError("batches must be an iterable of batches. For one, pass [batch].")
    with calls.explained("Reading batches"):
        found = list(itertools.islice(batches, steps))
    if not found:
        raise InputError("batches is empty. Give at least one.")
    return list(itertools.islice(itertools.cycle(found), steps))


class _Study:
    """Chooses the widths, and keeps the runs of the latest recipe for its later measurements."""

    def __init__(
        self,
        training: Training,
        batches: list[Any],
        widths: list[int] | None,
        seed: int,
        progress: bool,
    ) -> None:
        from widelimit._studies.scaling.anatomy import anatomy_of  # It imports PyTorch.

        self.training, self.batches, self.seed, self.progress = training, batches, seed, progress
        self.recipe, self.runs = Recipe(base=training.model.width), dict[tuple[int, int], Run]()
        self.widths, self.is_free = widths or self._usual_widths(), widths is None
        with calls.within_memory():
            first, second = (training.model._made(self.widths[0]) for _ in range(2))
        require_separate(first, second)
        self.layers = [name for name, _ in first.named_modules()]
        second_width = next(each for each in self.widths if each >= 2 * self.widths[0])
        self._require_room()
        self.anatomy = anatomy_of(self._trainer, (self.widths[0], second_width))

    def _usual_widths(self) -> list[int]:
        """From as little as an eighth of the base, if the model can be that narrow."""
        model = self.training.model
        first = model.width * math.ceil(_LEAST_WIDTH / model.width)
        while first % (2 * (model.multiple_of or 1)) == 0:
            if first // 2 < max(_LEAST_WIDTH, model.width // 8) or not self._runs_at(first // 2):
                break
            first //= 2
        return [first * 2**power for power in range(len(_SEEDS))]

    def _runs_at(self, width: int) -> bool:
        try:
            trainer = self._trainer(width, Anatomy(needs_rules=True))
            trainer.loss(0, trainer.watcher())
        except ResourceError:
            return True  # A wider one would not fit either.
        except InputError:
            return False
        return True

    def _require_room(self) -> None:
        """For the widest, before any work. Its size is read from a module without values."""
        from widelimit._studies.scaling.runs import require_room

        try:
            with import_torch().device("meta"):
                widest = self.training.model._made(self.widths[-1])
            self.size = sum(each.numel() for each in widest.parameters())
        except (InputError, ValueError):  # It reads its own weights as it is built, or is lazy.
            self.size = 0  # Each run then checks its own.
        require_room(self.size, self.widths[-1])

    def _trainer(self, width: int, anatomy: Anatomy, number: int = 0) -> "Trainer":
        from widelimit._studies.scaling.runs import Trainer

        seed_generators(
            int(np.random.SeedSequence([self.seed, width, number]).generate_state(1)[0])
        )
        return Trainer(self.training, self.recipe, width, self.batches, anatomy)

    def measure(self, recipe: Recipe, is_thorough: bool) -> Diagnosis:
        """If a thorough one cannot decide, it doubles the widths or the seeds."""
        if recipe != self.recipe:
            self.recipe, self.runs = recipe, {}
        widths, seeds, size = self.widths, 2 if is_thorough else 1, self.size
        found = self._diagnosis(widths, seeds)
        for tries in range(_FURTHER_WIDTHS + 1 if is_thorough else 0):
            is_noise = found.wants_seeds
            if found.regime != "undecided" or (tries == _FURTHER_WIDTHS and not is_noise):
                break
            if self.is_free and not is_noise and (size := 4 * size) <= _MOST_PARAMETERS:
                widths = [*widths[1:], 2 * widths[-1]]
            else:
                seeds *= 2
            found = self._diagnosis(widths, seeds)
        return found

    def _diagnosis(self, widths: list[int], seeds: int) -> Diagnosis:
        from widelimit._studies.scaling.anatomy import require_same_names
        from widelimit._studies.scaling.runs import measure_run

        counts = [_SEEDS[0]] * (len(widths) - len(_SEEDS)) + list(_SEEDS[-len(widths) :])
        wanted = [
            (w, n) for w, count in zip(widths, counts, strict=True) for n in range(count * seeds)
        ]
        label = (
            "Training" if self.recipe == Recipe(base=self.recipe.base) else "Trying a correction"
        )
        with progress_bar(label, len(wanted), self.progress) as advance:
            for width, number in wanted:
                if (width, number) not in self.runs:
                    trainer = self._trainer(width, self.anatomy, number)
                    require_same_names(self.anatomy.sizes, trainer)
                    self.runs[width, number] = measure_run(trainer)
                advance()
        runs = {w: [self.runs[at] for at in wanted if at[0] == w] for w in widths}
        return Diagnosis(self.anatomy, runs)
