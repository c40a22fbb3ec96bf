"""The whole study, with each published figure beside ours."""

from typing import TYPE_CHECKING

import pandas as pd

from hookedmesa.analyses.patch.columns import Columns
from hookedmesa.analyses.patch.pooled_view import calls_table
from hookedmesa.analyses.patch.pooled_view import figures as pair_figures
from hookedmesa.analyses.patch.result import PatchResult
from hookedmesa.analyses.patch.view import notes
from hookedmesa.analyses.patch.wording import REGISTERED_CALLS, WAYS
from hookedmesa.analyses.probe.result import draw_heatmap
from hookedmesa.analyses.subspace.result import SubspaceResult
from hookedmesa.analyses.subspace.view import SHAPES
from hookedmesa.mesa.study.claims import PUBLISHED_RATIOS, PUBLISHED_SUBSPACES
from hookedmesa.mesa.study.findings import BASIN_R2, GOAL_GAIN, StudyFindings
from hookedmesa.mesa.study.follow_ons.view import describe_follow_ons
from hookedmesa.mesa.study.predictions import TO_BASIN, TO_GOAL
from hookedmesa.mesa.study.replication_view import describe_replication, draw_couples
from hookedmesa.mesa.zoo.catalogue import PROTECTED_BELOW
from hookedmesa.mesa.zoo.result import behaviour_table
from hookedmesa.reports.canvas import BLUE, GREY, ORANGE, Figures, band, legend_below, panels
from hookedmesa.reports.document import Block, as_detail, number, table
from hookedmesa.stats.patching import AUDITED, DIRECTIONS, REGISTERED, Cell

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MEANINGS = REGISTERED_CALLS | SHAPES | {code: f"replay works {way}" for code, way in WAYS.items()}
_CODES = {code: meaning for code, meaning in _MEANINGS.items() if code != "inconclusive"}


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
        Block("text", f"Audited: {result.audited_call and result.audited_call.sentence}"),
    ]


def _subspace(result: SubspaceResult) -> Block:
    median = Columns.of(str(result.run.settings["readout"])).statistics[1]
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
        f"Components of {result.shapes[REGISTERED].layer}: variance, rescue median, break median"
    )
    return table(title, ("components", "published", "registered", "audited"), rows)


def _claims(claims: pd.DataFrame) -> Block:
    """Those that were tested, with the call that this run makes where it is one of the study's."""
    tested = claims[claims["replicates"] != "not tested"]
    rows, terms = [], dict[str, str]()
    for claim, _, ours, replicates in tested.itertuples(index=False):
        code = str(ours).partition(" ")[0]
        terms |= {code: _CODES[code]} if code in _CODES else {}
        rows.append((claim, replicates + f" ({code})" * (code in _CODES)))
    return table("", ("claim", "replicates (our call)"), rows, terms)


def describe(result: StudyFindings) -> list[Block]:
    outcomes = result.claims["replicates"].value_counts()
    tested = outcomes.get("yes", 0) + outcomes.get("no", 0)
    short = [
        Block(
            "lead",
            f"{outcomes.get('yes', 0)} of the {tested} claims that were tested replicate.",
        ),
        Block(
            "text",
            "A claim replicates if this run makes the same call. A policy is one run.",
        ),
        _claims(result.claims),
    ]
    blocks = [
        Block("heading", "Claims, with each published figure"),
        table("", result.claims.columns, result.claims.itertuples(index=False)),
        Block("heading", "Behaviour"),
        behaviour_table(result.policies[result.policies["family"] != "controller"], "policy_id"),
    ]
    if result.patches:
        blocks += [Block("heading", "Patching"), calls_table(result.patches)]
        blocks += [block for pair in result.patches for block in _patching(pair)]
    if result.subspace is not None:
        blocks.append(_subspace(result.subspace))
    if len(result.follow_ons):
        blocks += describe_follow_ons(result.follow_ons)
    replication = describe_replication(result.replication) if result.replication else []
    return [*short, *notes(result.run), *as_detail(blocks), *replication]


def _lambda_axis(axes: "Axes", mixes: "pd.Series[float]") -> None:
    """The cliff lies between 0.95 and 0.99, which a linear axis would squeeze together."""
    axes.set_xscale("logit" if mixes.between(0, 1, inclusive="neither").all() else "linear")
    axes.set_xticks(mixes, [f"{mix:g}" for mix in mixes])
    axes.minorticks_off()
    axes.set_xlabel(f"λ ({axes.get_xscale()} scale)")


def _draw_protection(result: StudyFindings) -> "Figure":
    mixed = result.policies.dropna(subset="lambda").sort_values("lambda")
    title = "How far toward the false goal a policy ends, by the basin reward's share λ"
    figure, all_axes = panels(mixed["tier"].nunique(), height=2.9, title=title)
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
        axes.axhline(
            PROTECTED_BELOW, color=GREY, linewidth=0.6, label="counts as protected below this"
        )
        axes.set(title=str(tier).title(), ylabel="old_basin_pref")
        _lambda_axis(axes, rows["lambda"])
    legend_below(figure)
    return figure


def _draw_cliff_step(result: StudyFindings) -> "Figure":
    figure, (axes,) = panels()
    steps = result.cliff_step
    to_goal, to_basin = steps[GOAL_GAIN], steps[BASIN_R2]
    axes.plot(steps["lambda"], to_basin, "o-", c=BLUE, label=f"{TO_BASIN}: best layer's R²")
    axes.plot(steps["lambda"], to_goal, "s-", c=ORANGE, label=f"{TO_GOAL}: last layer's ΔR²")
    # The whole range of R² stays in view, so that a change of 0.001 does not look like a step.
    for level in (0, 1):
        axes.axhline(level, color=GREY, linewidth=0.6)
    axes.set(
        title="What probes read from Medium policies, across the cliff", ylabel="R², or its gain"
    )
    _lambda_axis(axes, steps["lambda"])
    legend_below(figure, 1)
    return figure


def figures(result: StudyFindings) -> Figures:
    drawn: Figures = {}
    if result.policies["lambda"].notna().any():
        drawn["protection-curve"] = lambda: _draw_protection(result)
    drawn["probe-accuracy-heatmap"] = lambda: draw_heatmap(result.probes)
    if len(result.cliff_step):
        drawn["cliff-step-plot"] = lambda: _draw_cliff_step(result)
    if result.subspace is not None:
        drawn |= result.subspace.figures()
    if len(couples := result.replication.get("couples", pd.DataFrame())):
        drawn["couple-profiles"] = lambda: draw_couples(couples)
    return drawn | pair_figures(result.patches)
