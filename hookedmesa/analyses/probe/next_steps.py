"""From "it is there" to "it is used": which direction to steer and ablate, and where."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from hookedmesa.analyses.probe.direction import PATTERN
from hookedmesa.directions.targets import Target
from hookedmesa.policy.sites import ACTION, is_critics


class NextStep(NamedTuple):
    """`policy` is a position among those that were probed. The last two are directions' names."""

    policy: int
    target: str
    layer: str
    steer: str
    ablate: str


def with_scores(cells: pd.DataFrame) -> pd.DataFrame:
    """With `score`, which is balanced accuracy for classes and else R², and a guess's `chance`."""
    scored = cells.assign(score=cells["r2_test"], score_low=cells["r2_test_low"])
    if "chance" not in cells:
        return scored.assign(chance=0.0, is_class=False)
    is_class = cells["chance"].notna()
    return scored.assign(
        score=cells["balanced_accuracy"].where(is_class, cells["r2_test"]),
        score_low=cells["balanced_accuracy_low"].where(is_class, cells["r2_test_low"]),
        chance=cells["chance"].fillna(0.0),
        is_class=is_class,
    )


def _one_direction(spec: str, target: Target) -> str:
    if target.values.shape[1] == 1:
        return f"probe:{spec}:{PATTERN}"
    if target.classes and "=" not in spec:
        return f"probe:{spec.removesuffix(':class')}={target.classes[-1]}:{PATTERN}"
    return f"probe:{spec}:1:{PATTERN}"


def next_steps(
    position: int,
    rows: Sequence[Mapping[str, object]],
    specs: Mapping[str, str],
    targets: Mapping[str, Target],
) -> Iterator[NextStep]:
    """For each target with a name, the actor's layer that decodes it best, if one beats a guess."""
    cells = with_scores(pd.DataFrame(list(rows)))
    inside = [not (is_critics(n) or n.startswith("input") or n == ACTION) for n in cells["layer"]]
    decoded = cells[inside].query("score_low > chance")
    for name, own in decoded[decoded["feature"].isin(list(specs))].groupby("feature", sort=False):
        spec, layer = specs[str(name)], own["layer"].iloc[own["score"].argmax()]
        steered = _one_direction(spec, targets[str(name)])
        yield NextStep(position, str(name), layer, steered, f"probe:{spec}:{PATTERN}")
