"""A run's checkpoints, in the order in which they were saved."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from hookedmesa.errors import InputError, check_count, option
from hookedmesa.formats.checkpoints import checkpoints_in, training_step
from hookedmesa.formats.sources import PolicySource
from hookedmesa.policy.hooked_policy import HookedMesaPolicy

MOST_CHECKPOINTS = 1000


def unfolded(sources: Sequence[PolicySource]) -> list[PolicySource]:
    """With a training folder that is given alone replaced by its checkpoints."""
    [first, *others] = sources
    if not others and isinstance(first, str | Path) and Path(first).is_dir():
        sources = checkpoints_in(first)
    check_count("The number of checkpoints", len(sources), 2, MOST_CHECKPOINTS)
    return list(sources)


def _varying_numbers(paths: Sequence[Path]) -> list[int] | None:
    """For paths that are alike but for one number, such as that of a folder."""
    parts = [re.split(r"(\d{1,18})", str(path)) for path in paths]
    if len(set(map(len, parts))) > 1:
        return None
    varying = [column for column in zip(*parts, strict=True) if len(set(column)) > 1]
    return list(map(int, varying[0])) if len(varying) == 1 and varying[0][0].isdigit() else None


def _steps(policies: Sequence[HookedMesaPolicy]) -> list[int | None]:
    paths = [Path(policy.info.source or "") for policy in policies]
    if not all(path.is_file() for path in paths):
        return [None] * len(paths)
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("A checkpoint is named twice.")
    steps = [training_step(path) for path in paths]
    if len(set(steps)) < len(steps):
        return [*(_varying_numbers(paths) or steps)]
    return steps


def in_training_order(
    policies: Sequence[HookedMesaPolicy],
) -> tuple[list[HookedMesaPolicy], list[int | None], list[str]]:
    """The policies, the step of each, and notes on any order that had to be assumed."""
    steps = _steps(policies)
    unknown = [p.info.name for p, step in zip(policies, steps, strict=True) if step is None]
    if len(unknown) == len(steps):
        return list(policies), steps, ["No checkpoint has a number, so they were taken as given."]
    best = [name for name in unknown if "best" in name.lower()]
    if best or len(unknown) > 1:
        raise InputError(
            f"Nothing says when {', '.join(best or unknown)} was saved. Leave it out, or put its "
            "step in its name, as in model_5000."
        )
    order = sorted(range(len(steps)), key=lambda i: math.inf if steps[i] is None else steps[i] or 0)
    notes = [f"{name} has no number, and was taken as the last." for name in unknown]
    return [policies[index] for index in order], [steps[index] for index in order], notes


def change_at(steps: Sequence[int | None], at: int) -> tuple[int, int]:
    """The last checkpoint before step `at`, and the next. Without steps, `at` is a position."""
    numbers = [step for step in steps if step is not None] or list(range(len(steps)))
    after = sum(number < at for number in numbers)
    if not 0 < after < len(steps):
        raise InputError(
            f"{option('at')} must be above {numbers[0]:,} and at most {numbers[-1]:,}, not {at:,}."
        )
    return after - 1, after
