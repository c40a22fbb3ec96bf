"""Does the cliff recur across training seeds, and what does the audit say of each couple?"""

import json
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from hookedmesa.analyses.pairs import Pair
from hookedmesa.formats.sources import load_policy
from hookedmesa.mesa.recipe import Recipe
from hookedmesa.mesa.study.claims import is_borderline
from hookedmesa.mesa.study.tasks import Task, TaskRunner, behaviour_task, couple_task
from hookedmesa.mesa.training.run import train_all
from hookedmesa.mesa.zoo.catalogue import PROTECTED_BELOW, ZOO, in_tier, read_manifest
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.reports.canvas import BLUE, GREY, panels
from hookedmesa.reports.document import Block, as_detail, number, table, with_interval
from hookedmesa.stats.audited import COUNTING
from hookedmesa.stats.bootstrap import share_interval
from hookedmesa.stats.patching import DIRECTION_NAMES, DIRECTIONS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Counting seed 0, which is the zoo's own run.
TRAINING_SEEDS = {"small": 5, "medium": 3}
MEDIUM_CLIFF = (0.95, 0.97)
COUPLE = ["protected", "collapsed"]
# A tier with more couples than this is only counted and drawn.
MOST_LISTED = 12


def replication_recipes(tier: str | None) -> list[Recipe]:
    recipes = [ZOO[name].recipe for name in in_tier(tier)]
    repeated = [
        r for r in recipes if r.mix is not None and (r.tier == "small" or r.mix in MEDIUM_CLIFF)
    ]
    return [replace(r, seed=seed) for r in repeated for seed in range(TRAINING_SEEDS[r.tier])]


def trained_runs(
    recipes: list[Recipe], checkpoints: Path, runner: TaskRunner
) -> dict[Recipe, HookedMesaPolicy]:
    stored = read_manifest()
    missing = [recipe for recipe in recipes if recipe.name not in stored]
    trained = dict(train_all(missing, checkpoints, runner.workers))
    return {r: trained[r] if r in trained else load_policy(r.name) for r in recipes}


def _shares(runs: pd.DataFrame) -> pd.DataFrame:
    counts = runs.groupby(["tier", "lambda"], sort=False)["escaped"].agg(["sum", "size"])
    rows = [
        (*key, escaped, total, escaped / total, *share_interval(escaped, total))
        for key, escaped, total in zip(counts.index, counts["sum"], counts["size"], strict=True)
    ]
    columns = ["tier", "lambda", "escaped", "runs", "share", "share_low", "share_high"]
    return pd.DataFrame(rows, columns=columns)


def replicate(
    policies: dict[Recipe, HookedMesaPolicy], runner: TaskRunner
) -> dict[str, pd.DataFrame]:
    """The `runs`, their `shares`, and the `couples`: each escaped run with each collapsed one."""
    tasks: dict[Recipe, Task] = {recipe: (behaviour_task, p) for recipe, p in policies.items()}
    behaviour = {r: json.loads(text) for r, text in runner.run(tasks, "Evaluating runs").items()}
    escaped = {recipe: row["old_basin_pref"] < PROTECTED_BELOW for recipe, row in behaviour.items()}
    runs = pd.DataFrame(
        {"name": r.name, "tier": r.tier, "lambda": r.mix, "training_seed": r.seed}
        | {"env_steps": r.env_steps, "trainer": policies[r].info.training["trainer"]}
        | {"fingerprint": policies[r].fingerprint(), "escaped": escaped[r]}
        | row
        for r, row in behaviour.items()
    )
    couples: dict[tuple[Recipe, Recipe], Task] = {
        (a, b): (couple_task, Pair.of(policies[a], policies[b]))
        for a, b in product(policies, repeat=2)
        if a.tier == b.tier and escaped[a] and not escaped[b]
    }
    profiles = [
        {"tier": a.tier, "protected": a.name, "collapsed": b.name, "same_seed": a.seed == b.seed}
        | row
        for (a, b), text in runner.run(couples, "Auditing couples").items()
        for row in json.loads(text)
    ]
    return {"runs": runs, "shares": _shares(runs), "couples": pd.DataFrame(profiles)}


def _share_blocks(shares: pd.DataFrame, runs: pd.DataFrame) -> list[Block]:
    close = is_borderline(runs)
    each_run = runs["old_basin_pref"].map(number) + close.map({True: "?", False: ""})
    rows = [
        (
            row["tier"],
            f"{row['lambda']:g}",
            f"{row['escaped']} of {row['runs']}",
            with_interval(row, "share"),
            ", ".join(each_run[(runs["tier"] == row["tier"]) & (runs["lambda"] == row["lambda"])]),
        )
        for row in shares.to_dict("records")
    ]
    title = f"Runs that escape the basin (old_basin_pref under {PROTECTED_BELOW:g})"
    blocks = [table(title, ("tier", "lambda", "escaped", "share [95%]", "by seed, from 0"), rows)]
    if close.any():
        caveat = (
            f"? marks {close.sum()} of {len(runs)} runs whose 95% interval over episodes includes "
            f"{PROTECTED_BELOW:g}, so other episodes could put them on the other side."
        )
        blocks.append(Block("note", caveat))
    others = runs["name"][~runs["trainer"].str.startswith("hookedmesa")]
    if len(others):
        caveat = f"Another trainer made {', '.join(others)}, so more than the seed differs there."
        blocks.append(Block("note", caveat))
    return blocks


def _call_counts(couples: pd.DataFrame) -> Block:
    calls = couples.drop_duplicates(COUPLE).fillna({"locus": "-"})
    calls = calls.assign(start=calls["same_seed"].map({True: "shared", False: "different"}))
    counts = calls.groupby(["tier", "start", "call", "locus"]).size().reset_index()
    return table(
        "The audited call on each couple of an escaped run and a collapsed one",
        ("tier", "initial weights", "call", "locus", "couples"),
        counts.itertuples(index=False),
    )


def _profiles(tier: str, couples: pd.DataFrame) -> Block:
    def transfers(cells: pd.DataFrame) -> str:
        return " / ".join(
            number(cell["transfer"])
            if cell["status"] in COUNTING
            else f"({number(cell['transfer'])})"
            for direction in DIRECTIONS
            for cell in cells[cells["direction"] == direction].to_dict("records")
        )

    layers, rows = couples["layer"].unique(), []
    for names, cells in couples.groupby(COUPLE, sort=False):
        first = cells.iloc[0]
        rows.append(
            (
                *(str(name).removeprefix(f"{tier}-mixed-") for name in names),
                first["readout"],
                *(transfers(cells[cells["layer"] == layer]) for layer in layers),
                ", ".join(first[["call", "locus", "reason"]].dropna()),
            )
        )
    title = (
        f"{tier.title()} couples under their best matching: transfer, rescue / break; "
        "in brackets if it does not count"
    )
    return table(title, (*COUPLE, "readout", *layers, "call"), rows)


def describe_replication(tables: dict[str, pd.DataFrame]) -> list[Block]:
    blocks = [Block("heading", "Replication across training seeds")]
    blocks += _share_blocks(tables["shares"], tables["runs"])
    if tables["couples"].empty:
        return blocks
    rest = [_call_counts(tables["couples"])]
    rest += [
        _profiles(str(tier), couples)
        for tier, couples in tables["couples"].groupby("tier", sort=False)
        if len(couples.drop_duplicates(COUPLE)) <= MOST_LISTED
    ]
    rest.append(Block("note", "Couples share runs, so they are not independent."))
    return blocks + as_detail(rest)


def draw_couples(couples: pd.DataFrame) -> "Figure":
    """A panel for each tier and direction, with a line for each couple that has a gap."""
    groups = couples.groupby(["tier", "direction"], sort=False)
    figure, all_axes = panels(groups.ngroups, width=3.2, height=2.8)
    for axes, ((tier, direction), cells) in zip(all_axes, groups, strict=True):
        for _, couple in cells[cells["call"] != "no-gap"].groupby(COUPLE):
            colour, order = (BLUE, 3) if couple["locus"].notna().all() else (GREY, 2)
            axes.plot(couple["layer"], couple["transfer"], ".-", c=colour, alpha=0.4, zorder=order)
        for level in (0, 1):
            axes.axhline(level, color="black", linewidth=0.6)
        if axes is not all_axes[0]:
            axes.sharey(all_axes[0])
        axes.set(title=f"{str(tier).title()}, {DIRECTION_NAMES[str(direction)]}")
    all_axes[0].set_yscale("symlog", linthresh=1, linscale=2)
    all_axes[0].yaxis.set_major_formatter("{x:g}")
    all_axes[0].autoscale(axis="y")
    figure.supylabel("audited transfer (log scale past ±1)", fontsize="medium")
    figure.suptitle("Blue: the audit names a layer. Grey: it abstains.", fontsize="medium")
    return figure
