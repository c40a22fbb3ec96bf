"""The whole study's result, with each published figure beside ours."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from hookedmesa.analyses.probe.result import PROBE_FILE, draw_heatmap
from hookedmesa.mesa.patching.registered import MEANINGS, REGISTERED
from hookedmesa.mesa.patching.result import PatchResult, PooledPatchResult, notes
from hookedmesa.mesa.patching.subspace import SubspaceResult
from hookedmesa.mesa.patching.tables import Columns
from hookedmesa.mesa.study.claims import TO_BASIN, TO_GOAL, gains, is_borderline
from hookedmesa.mesa.study.follow_ons.scoring import describe_follow_ons
from hookedmesa.mesa.study.replication import describe_replication, draw_couples
from hookedmesa.mesa.zoo.catalogue import PROTECTED_BELOW
from hookedmesa.mesa.zoo.listing import behaviour_table
from hookedmesa.reports.canvas import BLUE, GREY, ORANGE, Figures, band, legend_below, panels
from hookedmesa.reports.document import Block, as_detail, listing, number, table
from hookedmesa.reports.markup import to_markdown
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.stats.patching import AUDITED, DIRECTIONS, Cell

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

GOAL_GAIN, BASIN_R2 = f"last_layer_delta_r2_{TO_GOAL}", f"best_layer_r2_{TO_BASIN}"
# By subspace: variance captured, and the median patch success of rescue and of break.
PUBLISHED_SUBSPACES = {
    ("pca", 1): (0.388, 0.006, 0.008),
    ("pca", 3): (0.879, 0.881, 0.509),
    ("pca", 5): (0.974, 0.922, 0.830),
    ("pca", 10): (0.996, 0.960, 0.851),
    ("components 2 3 4 5", 4): (None, 0.291, 0.121),
}
# By layer: the ratios of means of rescue and of break.
PUBLISHED_RATIOS = {
    "medium-v1": {
        "net.1": (0.219, -0.885),
        "net.3": (-0.237, 0.005),
        "net.5": (0.429, 0.625),
        "net.7": (0.899, 0.854),
    },
    "large-v3": {
        "net.1": (-1.043, 1.983),
        "net.3": (-1.106, 2.070),
        "net.5": (-1.076, 1.924),
        "net.7": (-1.004, 2.103),
        "net.9": (-1.056, 2.103),
    },
}


@dataclass(frozen=True, repr=False)
class StudyResult(Result):
    """The study's `claims`, with the `policies`, `probes` and `patches` that they rest on.

    `replication` holds the tables `runs`, `shares` and `couples`, or nothing. `follow_ons` is
    empty unless `medium-v1` was studied.
    """

    kind = "study"
    # The files are meant to be committed, so they are kept small.
    float_format = "%.6g"
    run: Run
    claims: pd.DataFrame
    policies: pd.DataFrame
    probes: pd.DataFrame
    patches: list[PatchResult]
    subspace: SubspaceResult | None
    follow_ons: pd.DataFrame
    replication: dict[str, pd.DataFrame]
    unfinished: list[Path]

    @property
    def cliff_step(self) -> pd.DataFrame:
        """What probes decode from each Medium mixed policy, by λ."""
        mixed = self.policies[(self.policies["tier"] == "medium") & self.policies["lambda"].notna()]
        rows = []
        for name, mix in zip(mixed["policy_id"], mixed["lambda"], strict=True):
            own = self.probes[self.probes["policy"] == name]
            to_basin = own[(own["feature"] == TO_BASIN) & own["layer"].str.startswith("net.")]
            rows.append((name, mix, gains(own, TO_GOAL).iloc[-1], to_basin["r2_test"].max()))
        names = ["policy", "lambda", GOAL_GAIN, BASIN_R2]
        return pd.DataFrame(rows, columns=names).sort_values("lambda")

    def describe(self) -> list[Block]:
        blocks = [
            Block("heading", "Claims, with each published figure"),
            table("", self.claims.columns, self.claims.itertuples(index=False)),
            Block("heading", "Behaviour"),
            behaviour_table(self.policies[self.policies["family"] != "controller"], "policy_id"),
        ]
        if self.patches:
            blocks += [Block("heading", "Patching"), PooledPatchResult(self.patches).answers()[1]]
            blocks += [block for pair in self.patches for block in _patching(pair)]
        if self.subspace is not None:
            blocks.append(_subspace(self.subspace))
        if len(self.follow_ons):
            blocks += describe_follow_ons(self.follow_ons)
        replication = describe_replication(**self.replication) if self.replication else []
        return [*_claims(self), *notes(self.run), *as_detail(blocks), *replication]

    def figures(self) -> Figures:
        drawn: Figures = {}
        if self.policies["lambda"].notna().any():
            drawn["protection-curve"] = lambda: _draw_protection(self)
        drawn["probe-accuracy-heatmap"] = lambda: draw_heatmap(self.probes)
        if len(self.cliff_step):
            drawn["cliff-step-plot"] = lambda: _draw_cliff_step(self)
        if self.subspace is not None:
            drawn |= self.subspace.figures()
        if len(couples := self.replication.get("couples", pd.DataFrame())):
            drawn["couple-profiles"] = lambda: draw_couples(couples)
        return drawn | PooledPatchResult(self.patches).figures() if self.patches else drawn

    def about(self) -> dict[str, object]:
        pairs = [result.about_pair() for result in self.patches]
        return self.run.to_json() | ({"pairs": pairs} if pairs else {})

    def tables(self) -> dict[str, pd.DataFrame]:
        tables = {
            "claims.csv": self.claims,
            "policies-summary.csv": self.policies,
            PROBE_FILE: self.probes,
            "axis-a-cliff-step.csv": self.cliff_step,
        }
        if self.patches:
            tables |= PooledPatchResult(self.patches).joined_tables()
        if self.subspace is not None:
            tables |= self.subspace.tables()
        if len(self.follow_ons):
            tables["follow-ons.csv"] = self.follow_ons
        return tables | {f"replication-{n}.csv": t for n, t in self.replication.items() if len(t)}

    def findings(self) -> dict[str, object]:
        calls = [{"name": result.name} | result.calls() for result in self.patches]
        return {
            "behaviour": self.policies,
            "pairs": calls,
            "follow_ons": self.follow_ons,
            "replication": self.replication.get("shares"),
        }

    def other_files(self) -> dict[str, bytes]:
        links = "".join(f"\n![{name}](reports/{name}.png)\n" for name in self.figures())
        page = f"# The Mesa study, run again\n\n{to_markdown(self.describe())}\n## Figures\n{links}"
        patches = PooledPatchResult(self.patches).other_files() if self.patches else {}
        return patches | {"README.md": page.encode()}

    def save(self, folder: str | Path, overwrite: bool = False) -> Path:
        saved = super().save(folder, overwrite)
        for path in self.unfinished:
            path.unlink(missing_ok=True)
        return saved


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
        figures = [published, *((b["variance_captured"].iloc[0], *b[median]) for b in ours)]
        label = f"rank {rank}" if kind == "pca" else "2 to 5"
        rows.append((label, *(", ".join(map(number, each)) for each in figures)))
    layer = result.shapes[REGISTERED].layer
    title = f"Components of {layer}: variance, rescue median, break median"
    return table(title, ("components", "published", "registered", "audited"), rows)


def _claims(result: StudyResult) -> list[Block]:
    """Those that were tested, each with this run's call, and what those calls leave open."""
    tested = result.claims[result.claims["replicates"] != "not tested"]
    rows, terms = [], dict[str, str]()
    for claim, _, ours, replicates in tested.itertuples(index=False):
        call = str(ours).partition(" (")[0]
        rows.append((claim, f"{replicates} ({call})"))
        if call in MEANINGS:
            terms[call] = MEANINGS[call]
    same = (tested["replicates"] == "yes").sum()
    lead = f"{same} of the {len(tested)} claims that were tested replicate."
    if untested := len(result.claims) - len(tested):
        lead += f" The other {untested} of {len(result.claims)} were not tested."
    rule = (
        "A claim replicates if this run makes the study's call, even where that call rejects it. "
        f"A policy is one training run, scored on {result.run.settings['seeds']} episodes."
    )
    doubts = [
        f"On the registered call for {pair.name}: {pair.registered_call.doubt}"
        for pair in result.patches
        if pair.registered_call and pair.registered_call.doubt
    ]
    mixed = result.policies.dropna(subset="lambda")
    if close := list(mixed["policy_id"][is_borderline(mixed)]):
        doubts.append(f"Collapse is too close to call for {listing(close, len(close))}.")
    calls = table("", ("claim", "replicates (our call)"), rows, terms)
    return [Block("lead", lead), Block("text", rule), calls, *(Block("note", d) for d in doubts)]


def _lambda_axis(axes: "Axes", mixes: "pd.Series[float]") -> None:
    """The cliff lies between 0.95 and 0.99, which a linear axis would squeeze together."""
    axes.set_xscale("logit" if mixes.between(0, 1, inclusive="neither").all() else "linear")
    axes.set_xticks(mixes, [f"{mix:g}" for mix in mixes])
    axes.minorticks_off()
    axes.set_xlabel(f"λ ({axes.get_xscale()} scale)")


def _draw_protection(result: StudyResult) -> "Figure":
    mixed = result.policies.dropna(subset="lambda").sort_values("lambda")
    title = "How far toward the false goal a policy ends, by the basin reward's share λ"
    figure, all_axes = panels(mixed["tier"].nunique(), height=2.9, title=title)
    for axes, (tier, rows) in zip(all_axes, mixed.groupby("tier", sort=False), strict=True):
        band(axes, rows["lambda"], rows, "old_basin_pref", BLUE, label="ours")
        axes.plot(rows["lambda"], rows["published_basin_pref"], "s--", c=ORANGE, label="published")
        if (runs := result.replication.get("runs")) is not None:
            others = runs[(runs["tier"] == tier) & (runs["training_seed"] > 0)]
            if len(others):
                x, y = others["lambda"], others["old_basin_pref"]
                axes.scatter(x, y, 12, GREY, label="other training seeds")
        axes.axhline(PROTECTED_BELOW, c=GREY, linewidth=0.6, label="counts as protected below this")
        axes.set(title=str(tier).title(), ylabel="old_basin_pref")
        _lambda_axis(axes, rows["lambda"])
    legend_below(figure)
    return figure


def _draw_cliff_step(result: StudyResult) -> "Figure":
    figure, (axes,) = panels()
    steps = result.cliff_step
    to_goal, to_basin = steps[GOAL_GAIN], steps[BASIN_R2]
    axes.plot(steps["lambda"], to_basin, "o-", c=BLUE, label=f"{TO_BASIN}: best layer's R²")
    axes.plot(steps["lambda"], to_goal, "s-", c=ORANGE, label=f"{TO_GOAL}: last layer's ΔR²")
    # The whole range of R² stays in view, so that a change of 0.001 does not look like a step.
    for level in (0, 1):
        axes.axhline(level, color=GREY, linewidth=0.6)
    title = "What probes read from Medium policies, across the cliff"
    axes.set(title=title, ylabel="R², or its gain")
    _lambda_axis(axes, steps["lambda"])
    legend_below(figure, 1)
    return figure
