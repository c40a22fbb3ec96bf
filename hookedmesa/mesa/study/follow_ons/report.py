"""Which follow-on methods a study runs, and their figures beside the published ones."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace

import pandas as pd

from hookedmesa.analyses.pairs import Pair
from hookedmesa.mesa.study.follow_ons import methods
from hookedmesa.mesa.study.follow_ons.methods import GAP, STEPS
from hookedmesa.mesa.study.follow_ons.scoring import DRAWS, RANKING_SEEDS
from hookedmesa.mesa.study.tasks import Task
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.reports.document import Block, number, table, with_interval

# By the zoo's names, the side that was protected in the study and the one that collapsed.
HELD_OUT = {
    "J1": ("medium-signature-terminal", "medium-reward"),
    "J2": ("medium-mixed-0.9", "medium-mixed-0.99"),
}
OTHER_SEED = "J3"
METHODS = (
    "The whole layer",
    "Sparse autoencoder",
    "Top feature",
    "Top 10 features",
    "Mean difference",
    "Principal components of the difference",
    "Parts of the five components",
    "The five components on other pairs",
    "Concentration of a component",
    "Asymmetry",
    "The five components' edit on the top units",
    "Zeroing one unit after the patch",
    "Zeroing a critical set (the rescue set / the break set)",
    "Overlap of critical sets",
    "Overlap of each component's critical sets",
    "Signed effects",
)


def follow_on_tasks(
    pair: Pair, by_role: Mapping[str, HookedMesaPolicy], other_seed: HookedMesaPolicy | None = None
) -> dict[str, Task]:
    """`other_seed`, a run from another training seed, stands in for the protected side in J3."""
    tasks: dict[str, Task] = {
        task.__name__: (task, pair)
        for task in (
            methods.each_component_task,
            methods.each_random_direction_task,
            methods.dictionary_task,
            methods.units_task,
            methods.subspaces_task,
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
        tasks[name] = (methods.other_pair_task, (pair, replace(Pair.of(*both), name=name)))
    return tasks


def follow_on_table(results: Iterable[str]) -> pd.DataFrame:
    rows = [row for text in results for row in json.loads(text)]
    table = pd.DataFrame(sorted(rows, key=lambda row: row["method"]))
    numbers = dict.fromkeys(("published", "value", "value_low", "value_high"), "float64")
    return table.astype(numbers | {"seeds": "Int64"}) if rows else table


def _line(rows: pd.DataFrame) -> tuple[str, str, str]:
    records = rows.to_dict("records")
    first = records[0]
    digits = 1 if first["method"] == 15 else 4 if first["method"] == 1 else 3
    pair = "" if first["pair"] == "main" else f"{first['pair']}, "
    published = " / ".join(number(row["published"], digits) for row in records)
    label = f"{pair}{first['statistic']}"
    return (
        f"control: {label}" if first["control"] else label,
        published if rows["published"].notna().any() else "",
        " / ".join(with_interval(row, "value", digits) for row in records),
    )


def _other_pairs(figures: pd.DataFrame) -> Block:
    about = {name: " against ".join(sides) for name, sides in HELD_OUT.items()}
    about[OTHER_SEED] = "a run from another training seed against the main pair's collapsed side"
    sentences = []
    for name, sides in about.items():
        statistics = set(figures[figures["pair"] == name]["statistic"])
        if not statistics:
            needs = "the replication's Medium runs" if name == OTHER_SEED else "those policies"
            ending = f", and is not tested without {needs}"
        elif statistics == {GAP}:
            ending = ", and is not patched, since they are not a protected and a collapsed policy"
        else:
            ending = ""
        sentences.append(f"{name} is {sides}{ending}.")
    return Block("text", " ".join(sentences))


def describe_follow_ons(figures: pd.DataFrame) -> list[Block]:
    opening = (
        "Each method patches the last hidden layer of medium-v1 as the study did, with a replayed "
        "donor and unmatched units, and is scored by patch success on old_basin_pref. Two figures "
        "are rescue / break. Directions are fitted, and units ranked, on seeds that do not score "
        f"them; ranking takes up to {RANKING_SEEDS}. A random patch or set is the mean of {DRAWS} "
        "draws. The published figures are from other weights, with no seed held out. Our "
        f"autoencoder keeps only positive activations and takes {STEPS:,} steps, not 10,000, so "
        "its dead share is not comparable."
    )
    blocks = [Block("heading", "Follow-on methods"), Block("text", opening), _other_pairs(figures)]
    for method, title in enumerate(METHODS):
        own = figures[figures["method"] == method]
        lines = [_line(rows) for _, rows in own.groupby(["pair", "statistic"], sort=False)]
        if lines:
            numbered = f"{method}: {title}" if method else title
            blocks.append(table(numbered, ("statistic", "published", "ours [95%]"), lines))
    return blocks
