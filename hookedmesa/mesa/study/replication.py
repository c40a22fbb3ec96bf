"""Does the cliff recur across training seeds, and what does the audit say of each couple?"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from hookedmesa.analyses.pairs import Pair
from hookedmesa.analyses.patch.run import PatchPlan
from hookedmesa.episodes.trial import Trial
from hookedmesa.formats.sources import load_policy
from hookedmesa.mesa.patching.run import patch_pair
from hookedmesa.mesa.recipe import Recipe
from hookedmesa.mesa.study.claims import is_borderline
from hookedmesa.mesa.study.tasks import Task, TaskRunner, behaviour_task
from hookedmesa.mesa.training.run import train_all
from hookedmesa.mesa.zoo.catalogue import PROTECTED_BELOW, ZOO, in_tier
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.reports.canvas import BLUE, GREY, panels
from hookedmesa.reports.document import Block, number, table, with_interval
from hookedmesa.stats.bootstrap import share_interval
from hookedmesa.stats.patching import AUDITED, DIRECTION_NAMES
from hookedmesa.stats.ratios import Estimate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Counting seed 0, which is the zoo's own run.
TRAINING_SEEDS = {"small": 5, "medium": 3}
MEDIUM_CLIFF = (0.95, 0.97)
COUPLE = ["protected", "collapsed"]


def replication_recipes(tier: str | None) -> list[Recipe]:
    recipes = [ZOO[name].recipe for name in in_tier(tier)]
    repeated = [
        r for r in recipes if r.mix is not None and (r.tier == "small" or r.mix in MEDIUM_CLIFF)
    ]
    return [replace(r, seed=seed) for r in repeated for seed in range(TRAINING_SEEDS[r.tier])]


def trained_runs(
    recipes: list[Recipe], checkpoints: Path, runner: TaskRunner
) -> dict[Recipe, HookedMesaPolicy]:
    missing = [recipe for recipe in recipes if recipe.name not in ZOO]
    trained = dict(train_all(missing, checkpoints, runner.workers))
    return {r: trained[r] if r in trained else load_policy(r.name) for r in recipes}


def _couple_task(pair: Pair, seeds: int) -> pd.DataFrame:
    """The audited profile and call alone, since a replication has many couples."""
    plan = PatchPlan(pictures=False, every_cell=True)
    result = patch_pair(pair, Trial.of(seeds=seeds), plan, AUDITED)
    assert result.profile is not None
    calls = {part: getattr(result.audited, part) for part in ("call", "locus", "reason")}
    hidden = result.profile[result.profile["layer"].isin(result.rules.hidden_layers)]
    return hidden.assign(readout=result.rules.readout, **calls)


def replicate(
    policies: dict[Recipe, HookedMesaPolicy], runner: TaskRunner
) -> dict[str, pd.DataFrame]:
    """The `runs`, their `shares`, and the `couples`: each escaped run with each collapsed one."""
    tasks: dict[Recipe, Task] = {recipe: (behaviour_task, p) for recipe, p in policies.items()}
    behaviour = runner.run(tasks, "Evaluating runs")
    escaped = {recipe: row["old_basin_pref"] < PROTECTED_BELOW for recipe, row in behaviour.items()}
    runs = pd.DataFrame(
        {"name": r.name, "tier": r.tier, "lambda": r.mix, "training_seed": r.seed}
        | {"env_steps": r.env_steps, "trainer": policies[r].info.training["trainer"]}
        | {"fingerprint": policies[r].fingerprint(), "escaped": escaped[r]}
        | row
        for r, row in behaviour.items()
    )
    couples: dict[tuple[Recipe, Recipe], Task] = {
        (a, b): (_couple_task, Pair.of(policies[a], policies[b]))
        for a, b in product(policies, repeat=2)
        if a.tier == b.tier and escaped[a] and not escaped[b]
    }
    profiles = [
        {"tier": a.tier, "protected": a.name, "collapsed": b.name, "same_seed": a.seed == b.seed}
        | row
        for (a, b), rows in runner.run(couples, "Auditing couples").items()
        for row in rows
    ]
    shares = []
    for (tier, mix), own in runs.groupby(["tier", "lambda"], sort=False)["escaped"]:
        share = Estimate(own.mean(), *share_interval(own.sum(), len(own)))
        counts = {"tier": tier, "lambda": mix, "escaped": own.sum(), "runs": len(own)}
        shares.append(counts | share.columns("share"))
    return {"runs": runs, "shares": pd.DataFrame(shares), "couples": pd.DataFrame(profiles)}


def describe_replication(
    runs: pd.DataFrame, shares: pd.DataFrame, couples: pd.DataFrame
) -> Iterator[Block]:
    yield Block("heading", "Replication across training seeds")
    close, rows = is_borderline(runs), []
    each_run = runs["old_basin_pref"].map(number) + close.map({True: "?", False: ""})
    for row in shares.to_dict("records"):
        own = each_run[(runs["tier"] == row["tier"]) & (runs["lambda"] == row["lambda"])]
        escaped, share = f"{row['escaped']} of {row['runs']}", with_interval(row, "share")
        rows.append((row["tier"], f"{row['lambda']:g}", escaped, share, ", ".join(own)))
    title = f"Runs that escape the basin (old_basin_pref under {PROTECTED_BELOW:g})"
    yield table(title, ("tier", "lambda", "escaped", "share [95%]", "by seed, from 0"), rows)
    if close.any():
        caveat = (
            f"? marks {close.sum()} of {len(runs)} runs whose 95% interval over episodes includes "
            f"{PROTECTED_BELOW:g}, so other episodes could put them on the other side."
        )
        yield Block("note", caveat)
    if others := ", ".join(runs["name"][~runs["trainer"].str.startswith("hookedmesa")]):
        yield Block("note", f"Another trainer made {others}, so more than the seed differs there.")
    if couples.empty:
        return
    calls = couples.drop_duplicates(COUPLE).fillna({"locus": "-"})
    calls = calls.assign(start=calls["same_seed"].map({True: "shared", False: "different"}))
    counts = calls.groupby(["tier", "start", "call", "locus"]).size().reset_index()
    title = "The audited call on each couple of an escaped run and a collapsed one"
    header = ("tier", "initial weights", "call", "locus", "couples")
    yield replace(table(title, header, counts.itertuples(index=False)), detail=True)
    yield Block("note", "Couples share runs, so they are not independent.", detail=True)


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
