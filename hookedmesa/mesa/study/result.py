"""The whole study's result, with each published figure beside ours."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from hookedmesa.analyses.probe.result import PROBE_FILE, draw_heatmap
from hookedmesa.mesa.patching.registered import MEANINGS, REGISTERED
from hookedmesa.mesa.patching.result import PatchResult, PooledPatchResult, notes
from hookedmesa.mesa.patching.subspace import SubspaceResult
from hookedmesa.mesa.patching.tables import Columns
from hookedmesa.mesa.study.claims import TO_BASIN, TO_GOAL, gains, is_borderline
from hookedmesa.mesa.study.follow_ons import DRAWS, GAP, HELD_OUT, OTHER_SEED, RANKING_SEEDS, STEPS
from hookedmesa.mesa.zoo.catalogue import PROTECTED_BELOW
from hookedmesa.mesa.zoo.listing import behaviour_table
from hookedmesa.reports.canvas import BLUE, GREY, ORANGE, Figures, band, legend_below, panels
from hookedmesa.reports.document import Block, as_detail, listing, number, table, with_interval
from hookedmesa.reports.markup import to_markdown
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.stats.patching import AUDITED, DIRECTION_NAMES, DIRECTIONS, Cell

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
COUPLE = ["protected", "collapsed"]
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
            drawn["couple-profiles"] = lambda: _draw_couples(couples)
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
        calls = [{"name": result.name} | result.findings() for result in self.patches]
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
        f"them; ranking takes up to {RANKING_SEEDS}. A random patch or set is the mean "
        f"of {DRAWS} draws. The published figures are from other weights, with no seed "
        "held out. Our autoencoder keeps only positive activations and takes "
        f"{STEPS:,} steps, not 10,000, so its dead share is not comparable."
    )
    blocks = [Block("heading", "Follow-on methods"), Block("text", opening), _other_pairs(figures)]
    for method, title in enumerate(METHODS):
        own = figures[figures["method"] == method]
        lines = [_line(rows) for _, rows in own.groupby(["pair", "statistic"], sort=False)]
        if lines:
            numbered = f"{method}: {title}" if method else title
            blocks.append(table(numbered, ("statistic", "published", "ours [95%]"), lines))
    return blocks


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


def _draw_couples(couples: pd.DataFrame) -> "Figure":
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
