"""Random sets of units and random subspaces, as large as what was ablated."""

from collections.abc import Hashable, Sequence

import numpy as np

from hookedmesa.directions.basis import Basis
from hookedmesa.envs.record import Readouts
from hookedmesa.interventions.edits import Edit, Replace, ReplaceSubspace
from hookedmesa.stats.bootstrap import mean_with_interval

DEFAULT_CONTROLS = 19
MAX_CONTROLS = 199


def random_edits(edit: Edit, width: int, count: int) -> dict[Hashable, Edit]:
    """Up to `count` different ones. Targets of one size share most of theirs, under one key.

    A set is drawn from the other units, as far as they go. A whole layer has no control.
    """
    if isinstance(edit, ReplaceSubspace):
        rank = edit.basis.rank
        draws = range(1, count + 1) if rank < width else ()
        return {
            f"random subspace {n} of rank {rank}": ReplaceSubspace(
                Basis.spanning(np.random.default_rng(n).normal(size=(width, rank)))
            )
            for n in draws
        }
    assert isinstance(edit, Replace) and edit.units is not None
    own, random, found = set(edit.units), np.random.default_rng(0), dict[Hashable, Edit]()
    # A narrow layer has fewer sets than are asked for.
    for _ in range(20 * count if len(own) < width else 0):
        order = sorted(random.permutation(width).tolist(), key=own.__contains__)
        members = sorted(order[: len(own)])
        found["+".join(map(str, members))] = Replace(members)
        if len(found) == count:
            break
    return found


def control_columns(
    edited: Readouts, controls: Sequence[Readouts], baseline: Readouts, readout: str
) -> dict[str, float]:
    """`excess` is the effect less the controls' mean effect, with an interval over the seeds."""
    changes = np.array([control[readout] - baseline[readout] for control in controls])
    own, effects = edited[readout] - baseline[readout], changes.mean(axis=1)
    excess, low, high = mean_with_interval(own - changes.mean(axis=0))
    return {
        "controls": len(controls),
        "controls_as_large": int((np.abs(effects) >= abs(own.mean()) * (1 - 1e-6)).sum()),
        "control_effect": float(effects.mean()),
        "control_lowest": float(effects.min()),
        "control_highest": float(effects.max()),
        "excess": excess,
        "excess_low": low,
        "excess_high": high,
    }
