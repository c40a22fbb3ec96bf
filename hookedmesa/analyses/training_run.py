"""A training run's checkpoints, loaded and put in order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from hookedmesa.errors import InputError, NotFiniteError, check_count, option
from hookedmesa.formats.checkpoints import OrderError, checkpoints_in, in_training_order
from hookedmesa.formats.sources import PolicySource
from hookedmesa.interventions.donors import as_agent
from hookedmesa.interventions.intervention import Agent, network_of
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.names import distinct, told_apart
from hookedmesa.policy.wrapping import check_finite
from hookedmesa.reports.document import listing

MOST_CHECKPOINTS = 1000
Steps = Sequence[int | None]


def _file_of(source: PolicySource) -> Path | None:
    named = source.info.source if isinstance(source, HookedMesaPolicy) else source
    return Path(named) if isinstance(named, str | Path) and Path(named).is_file() else None


def _order(sources: Sequence[PolicySource], as_given: bool) -> tuple[list[int], Steps]:
    """The places of the sources in training order, and their steps."""
    paths = [path for path in map(_file_of, sources) if path]
    if as_given or len(paths) < len(sources):
        return list(range(len(sources))), [None] * len(sources)
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("A checkpoint is named twice.")
    try:
        ordered = in_training_order(paths)
    except OrderError as error:
        raise InputError(
            f"{error} Name the checkpoints oldest first, with {option('order', 'given')}."
        ) from None
    return [paths.index(each.path) for each in ordered], [each.step for each in ordered]


@dataclass(frozen=True)
class TrainingRun:
    """Checkpoints in training order. One that holds NaN has its error in place of a policy."""

    policies: Sequence[Agent | NotFiniteError]
    names: Sequence[str]
    steps: Steps
    notes: Sequence[str]

    @classmethod
    def of(
        cls,
        sources: Sequence[PolicySource],
        order: str = "numbers",
        load: Callable[[Sequence[PolicySource], int], Agent] | None = None,
    ) -> Self:
        """`load` is given all the sources, with a folder's files in its place, and one's place."""
        if order not in ("numbers", "given"):
            raise InputError(f"{option('order').rstrip('=')} is numbers or given, not {order!r}.")
        notes, steps = [], list[int | None]()
        if len(sources) == 1 and isinstance(sources[0], str | Path) and Path(sources[0]).is_dir():
            found, best = checkpoints_in(sources[0])
            sources, steps = [each.path for each in found], [each.step for each in found]
            if best:
                notes.append(f"Copies of the best model were left out: {listing(best)}.")
        check_count("The number of checkpoints", len(sources), 2, MOST_CHECKPOINTS)
        places, known = (range(len(steps)), steps) if steps else _order(sources, order == "given")
        policies, names, files = list[Agent | NotFiniteError](), [], []
        for place in places:
            source = sources[place]
            name = Path(str(source)).stem
            try:
                policy = load(sources, place) if load else as_agent(source)
                name = policy.info.name
                if (network := network_of(policy)) is not None:
                    check_finite(network)
                policies.append(policy)
            except NotFiniteError as error:
                policies.append(error)
            names.append(name)
            files.append(str(_file_of(source) or ""))
        names = distinct(told_apart(names, files))
        if known[0] is None and order != "given":
            notes.append(f"No checkpoint's step is known. The order taken is {listing(names)}.")
        elif known[-1] is None and order != "given":
            notes.append(f"{names[-1]} has no step, and was taken as the last.")
        return cls(policies, names, known, notes)

    def label(self, place: int) -> str:
        step = self.steps[place]
        if step is None or self.steps.count(step) > 1:
            return self.names[place]
        return f"checkpoint {step:,}"

    def change_at(self, at: int) -> tuple[int, int]:
        """The last checkpoint before step `at`, and the next. Without steps, it is a position."""
        numbers = [step for step in self.steps if step is not None] or range(len(self.steps))
        after = sum(number < at for number in numbers)
        if not 0 < after < len(self.steps):
            raise InputError(
                f"{option('at')} must be above {numbers[0]:,} and at most {numbers[-1]:,}, "
                f"not {at:,}."
            )
        return after - 1, after
