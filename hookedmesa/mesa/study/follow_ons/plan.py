"""Which follow-on tasks a study has, and the table that they fill."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace

import pandas as pd

from hookedmesa.analyses.pairs import Pair
from hookedmesa.mesa.study.follow_ons import dictionaries, other_pairs, subspaces, units
from hookedmesa.mesa.study.tasks import Task
from hookedmesa.policy.hooked_policy import HookedMesaPolicy

# By the zoo's names, the side that was protected in the study and the one that collapsed.
HELD_OUT = {
    "J1": ("medium-signature-terminal", "medium-reward"),
    "J2": ("medium-mixed-0.9", "medium-mixed-0.99"),
}
OTHER_SEED = "J3"


def follow_on_tasks(
    pair: Pair, by_role: Mapping[str, HookedMesaPolicy], other_seed: HookedMesaPolicy | None = None
) -> dict[str, Task]:
    """`other_seed`, a run from another training seed, stands in for the protected side in J3."""
    tasks: dict[str, Task] = {
        cell.__name__: (cell, pair)
        for cell in (
            units.each_component_cell,
            units.each_random_direction_cell,
            dictionaries.dictionary_cell,
            units.units_cell,
            subspaces.subspaces_cell,
        )
    }
    sides = {
        name: (by_role[first], by_role[second])
        for name, (first, second) in HELD_OUT.items()
        if first in by_role and second in by_role
    }
    if other_seed is not None:
        sides[OTHER_SEED] = (other_seed, pair.collapsed)
    for name, both in sides.items():
        tasks[name] = (other_pairs.other_pair_cell, (pair, replace(Pair.of(*both), name=name)))
    return tasks


def follow_on_table(results: Iterable[str]) -> pd.DataFrame:
    rows = [row for text in results for row in json.loads(text)]
    table = pd.DataFrame(sorted(rows, key=lambda row: row["method"]))
    numbers = dict.fromkeys(("published", "value", "value_low", "value_high"), "float64")
    return table.astype(numbers | {"seeds": "Int64"}) if rows else table
