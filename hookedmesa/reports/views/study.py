"""The whole study, with each published figure beside ours."""

from typing import TYPE_CHECKING

import pandas as pd

from hookedmesa.experiments.patch_columns import Columns
from hookedmesa.experiments.patch_result import PatchResult
from hookedmesa.experiments.subspace_patching import SubspaceResult
from hookedmesa.reports.canvas import BLUE, GREY, ORANGE, band, panels
from hookedmesa.reports.document import Block, number, provenance, table, with_interval
from hookedmesa.reports.render import Figures
from hookedmesa.reports.views.pooled_patch import calls_table, pair_figures
from hookedmesa.reports.views.probe import draw_heatmap
from hookedmesa.reports.views.subspace import draw_ranks
from hookedmesa.reports.views.zoo import behaviour_table
from hookedmesa.stats.sweep import AUDITED, DIRECTIONS, REGISTERED, Cell
from hookedmesa.study.claims import PUBLISHED_RATIOS, PUBLISHED_SUBSPACES
from hookedmesa.study.result import StudyResult
from hookedmesa.zoo.catalogue import PROTECTED_BELOW

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _patching(result: PatchResult) -> list[Block]:
    def both(protocol: str, layer: str) -> str:
        cells = [result.summary.cells.get(Cell(protocol, layer, d)) for d in DIRECTIONS]
        return " / ".join(
            number(cell[result.rules.readout].ratio) if cell else "-" for cell in cells
        )

    rows = [
        (layer, " / ".join(map(number, published)), both(REGISTERED, layer), both(AUDITED, layer))
        for layer, published in PUBLISHED_RATIOS[result.name].items()
    ]
    title = f"{result.name}: ratio of means on {result.rules.readout}, rescue / break"
    return [
        table(title, ("layer", "published", "registered", "audited"), rows),
        Block("text", f"Audited: {result.calls['audited']['sentence']}"),
    ]


def _subspace(result: SubspaceResult) -> Block:
    median = Columns.of(result.run["settings"]["readout"]).statistics[1]
    rows = []
    for (kind, rank), published in PUBLISHED_SUBSPACES.items():
        cells = result.cells[(result.cells["subspace"] == kind) & (result.cells["rank"] == rank)]
        ours = [cells[cells["protocol"] == protocol] for protocol in (REGISTERED, AUDITED)]
        figures = [
            published,
            *((both["variance_captured"].iloc[0], *both[median]) for both in ours),
        ]
        rows.append(
            (
                f"rank {rank}" if kind == "pca" else "2 to 5",
                *(", ".join(map(number, f)) for f in figures),
            )
        )
    title = (
        f"Components of {result.shapes[REGISTERED]['layer']}: variance, rescue median, break median"
    )
    return table(title, ("components", "published", "registered", "audited"), rows)


def _replication(tables: dict[str, pd.DataFrame]) -> list[Block]:
    shares = [
        (
            row["tier"],
            f"{row['lambda']:g}",
            f"{row['escaped']} of {row['runs']}",
            with_interval(row, "share"),
        )
        for row in tables["shares"].to_dict("records")
    ]
    title = f"Runs that escape the basin (old_basin_pref under {PROTECTED_BELOW:g})"
    blocks = [
        Block("heading", "Replication across training seeds"),
        table(title, ("tier", "lambda", "escaped", "share [95%]"), shares),
    ]
    if len(tables["couples"]):
        couples = (
            tables["couples"].drop_duplicates(["protected", "collapsed"]).fillna({"locus": "-"})
        )
        couples = couples.assign(
            start=couples["same_seed"].map({True: "shared", False: "different"})
        )
        counts = couples.groupby(["tier", "start", "call", "locus"]).size().reset_index()
        title = "The audited call on each couple of an escaped run and a collapsed one"
        blocks.append(
            table(
                title,
                ("tier", "initial weights", "call", "locus", "couples"),
                counts.itertuples(index=False),
            )
        )
        blocks.append(Block("note", "Couples share runs, so they are not independent."))
    return blocks


def describe(result: StudyResult) -> list[Block]:
    outcomes = result.claims["replicates"].value_counts()
    tested = outcomes.get("yes", 0) + outcomes.get("no", 0)
    blocks = [
        Block(
            "lead",
            f"{outcomes.get('yes', 0)} of the {tested} claims that were tested replicate.",
        ),
        Block(
            "text",
            "A claim replicates if this run makes the same call. A policy is one run.",
        ),
        table("", result.claims.columns, result.claims.itertuples(index=False)),
        Block("heading", "Behaviour"),
        behaviour_table(result.policies[result.policies["family"] != "controller"], "policy_id"),
    ]
    if result.patches:
        blocks += [Block("heading", "Patching"), calls_table(result.patches)]
        blocks += [block for pair in result.patches for block in _patching(pair)]
    if result.subspace is not None:
        blocks.append(_subspace(result.subspace))
    if result.replication:
        blocks += _replication(result.replication)
    return [*blocks, Block("heading", "Notes"), *provenance(result.run)]


def _draw_protection(result: StudyResult) -> "Figure":
    mixed = result.policies.dropna(subset="lambda").sort_values("lambda")
    figure, all_axes = panels(mixed["tier"].nunique(), width=4.6)
    for axes, (tier, rows) in zip(all_axes, mixed.groupby("tier", sort=False), strict=True):
        band(axes, rows["lambda"], rows, "old_basin_pref", BLUE, label="ours")
        axes.plot(
            rows["lambda"],
            rows["published_basin_pref"],
            "--",
            color=ORANGE,
            marker="s",
            label="published",
        )
        runs = result.replication.get("runs")
        if runs is not None and len(
            others := runs[(runs["tier"] == tier) & (runs["training_seed"] > 0)]
        ):
            axes.scatter(
                others["lambda"], others["old_basin_pref"], 12, GREY, label="other training seeds"
            )
        axes.axhline(PROTECTED_BELOW, color=GREY, linewidth=0.6, label="protected below")
        axes.set(title=str(tier).title(), xlabel="λ", ylabel="old_basin_pref")
        axes.legend()
    return figure


def _draw_cliff_step(result: StudyResult) -> "Figure":
    figure, (axes,) = panels()
    steps = result.cliff_step
    axes.plot(steps["lambda"], steps.iloc[:, -1], color=BLUE, marker="o")
    axes.set(title="Medium", xlabel="λ", ylabel="best layer's R² for dist_to_x_false")
    return figure


def figures(result: StudyResult) -> Figures:
    drawn: Figures = {}
    if result.policies["lambda"].notna().any():
        drawn["protection-curve"] = lambda: _draw_protection(result)
    drawn["probe-accuracy-heatmap"] = lambda: draw_heatmap(result.probes)
    if len(result.cliff_step):
        drawn["cliff-step-plot"] = lambda: _draw_cliff_step(result)
    if (subspace := result.subspace) is not None:
        drawn["subspace-ranks"] = lambda: draw_ranks(subspace)
    return drawn | pair_figures(result.patches)
