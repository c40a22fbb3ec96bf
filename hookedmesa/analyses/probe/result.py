"""Probe accuracy by policy, layer and target, and the tests to run next."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from hookedmesa.analyses.common import table_of
from hookedmesa.analyses.probe.concepts import PATTERN
from hookedmesa.directions.targets import TRAIN_SHARE, Target
from hookedmesa.policy.sites import is_critics
from hookedmesa.reports.canvas import Figures, panels
from hookedmesa.reports.document import (
    Block,
    Suggestion,
    as_detail,
    listing,
    meanings,
    number,
    with_interval,
)
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.stats.ratios import ALPHA

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PROBE_FILE = "axis-a-probe-accuracy.csv"
MOST_ROWS = 12
# An untrained network that is within this of the score does about as well.
ABOUT_AS_WELL = 0.02
# Where both probes are perfect, their penalties still differ a little, and on every episode.
SMALLEST_GAIN = 0.005
INPUT, GUESS, NEITHER = "the input", "a guess", "neither"
_READS = {
    INPUT: "{} better than from its input",
    GUESS: "{}, but not clearly better than from its input",
    NEITHER: "{} not clearly better than a guess",
}
_FLAGS = {
    "overfit": ("O", "the probe scores over 0.15 higher on its training episodes"),
    "shuffled_flag": ("S", "it scores over 0.05 on shuffled targets too, so do not trust it"),
}


class NextStep(NamedTuple):
    """`policy` is a position among those that were probed. The last two are directions' names."""

    policy: int
    target: str
    layer: str
    steer: str
    ablate: str


def _scored(row: Any) -> Any:
    """With its `score`, which is balanced accuracy for classes and else R², under one name."""
    is_class = not pd.isna(row.get("chance"))
    measure, score = ("accuracy", "balanced_accuracy") if is_class else ("r2", "r2_test")
    alike = {"is_class": is_class, "untrained": row[f"{measure}_untrained"]}
    for end in ("", "_low", "_high"):
        alike[f"score{end}"] = row[score + end]
        for rival in ("input", "untrained"):
            alike[f"over_{rival}{end}"] = row[f"delta_{measure}_vs_{rival}{end}"]
    return row | alike


def _beats(row: Any) -> str:
    if not row["score_low"] > (row["chance"] if row["is_class"] else 0):
        return NEITHER
    return INPUT if row["over_input_low"] > 0 and row["over_input"] > SMALLEST_GAIN else GUESS


def best_layers(rows: Iterable[Any], seeds: Any) -> list[Any]:
    """For each policy and target: the actor's, if any was probed. The best of many owes something
    to luck, so its lower bounds are stretched to hold for all of them at once."""

    def standing(row: Any) -> tuple[bool, bool]:
        return not row["layer"].startswith("input"), not is_critics(row["layer"])

    groups: dict[tuple[str, str], list[Any]] = {}
    for row in map(_scored, rows):
        groups.setdefault((row.get("policy"), row["feature"]), []).append(row)
    found, freedom = [], seeds - int(TRAIN_SHARE * seeds) - 1
    for own in groups.values():
        best = max(own, key=lambda row: (standing(row), row["score"]))
        rivals = list(map(standing, own)).count(standing(best))
        stretch = stdtrit(freedom, ALPHA / 2 / rivals) / stdtrit(freedom, ALPHA / 2)
        for name in ("score", "over_input", "over_untrained"):
            best[f"{name}_low"] = best[name] - stretch * (best[name] - best[f"{name}_low"])
        found.append(best)
    return found


def next_steps(
    position: int, best: Iterable[Any], specs: Mapping[str, str], targets: Mapping[str, Target]
) -> list[NextStep]:
    """For each target with a name, its `best` layer, if that beats a guess."""
    steps = []
    for row in best:
        if (name := row["feature"]) not in specs or _beats(row) == NEITHER:
            continue
        spec, classes = specs[name], targets[name].classes
        steered = ablated = f"probe:{spec}:{PATTERN}"
        if classes[2:] and "=" not in spec:
            steered = f"probe:{spec.removesuffix(':class')}={classes[-1]}:{PATTERN}"
        elif targets[name].values.shape[1] > 1:
            steered += ":1"
        steps.append(NextStep(position, name, row["layer"], steered, ablated))
    return steps


def _sentence(best: list[Any]) -> str:
    found = {how: [row["feature"] for row in best if _beats(row) == how] for how in _READS}
    untrained: dict[str, list[str]] = {}
    for row in (row for row in best if _beats(row) != NEITHER):
        if row["over_untrained"] <= ABOUT_AS_WELL:
            untrained.setdefault("does about as well", []).append(row["feature"])
        elif row["over_untrained_low"] <= 0:
            untrained.setdefault("is not clearly worse", []).append(row["feature"])
    if len({row["policy"] for row in best}) > 1:
        said = (
            f"A linear probe reads the target from a layer in {len(best) - len(found[NEITHER])} of "
            f"{len(best)} cases, and in {len(found[INPUT])} better than from the policy's input."
        )
        cases = [f"{how} in {len(targets)}" for how, targets in untrained.items()]
    else:
        parts = [_READS[how].format(listing(targets)) for how, targets in found.items() if targets]
        said = f"From the layers of {best[0]['policy']}, a probe reads {'. It reads '.join(parts)}."
        cases = [f"{how} on {listing(targets)}" for how, targets in untrained.items()]
    return f"{said} An untrained network {', and '.join(cases)}." if cases else said


def _score(row: Any, digits: int) -> str:
    return " ".join([number(row["score"], digits), *(m for n, (m, _) in _FLAGS.items() if row[n])])


def _terms(rows: Sequence[Any], where: str) -> dict[str, str]:
    scales = sorted({"balanced accuracy" if row["is_class"] else "R²" for row in rows})
    return {
        "score": f"{' or '.join(scales)} on held-out episodes{where}; 1 is perfect",
        "untrained": "the score of an untrained network of the same shape",
    } | dict(mark for name, mark in _FLAGS.items() if any(row[name] for row in rows))


def _answer(best: list[Any]) -> list[Block]:
    shown, several = best[:MOST_ROWS], len({row["policy"] for row in best}) > 1
    rows = [
        {"policy": row["policy"] if several else "", "target": row["feature"]}
        | {"layer": row["layer"], "score": _score(row, 2), "untrained": number(row["untrained"])}
        | {"beats": _beats(row)}
        | {"nonlinear": number(row["nonlinear"]) if "nonlinear" in row else ""}
        for row in shown
    ]
    terms = _terms(shown, ", at the best layer")
    terms["beats"] = "with 95% confidence: the same probe on the input, only a guess, or neither"
    terms |= meanings(*(row["feature"] for row in shown))
    title = f"The first {len(shown)} of {len(best)}" if len(best) > len(shown) else ""
    lead = Block("lead", f"{_sentence(best)} That does not show that a policy uses it.")
    return [lead, table_of(title, rows, terms)]


def _every_layer(policy: object, cells: pd.DataFrame) -> list[Block]:
    """Each target's layers together."""
    groups = cells.groupby("feature", sort=False)
    rows = [_scored(row) for _, group in groups for row in group.to_dict("records")]
    linear, nonlinear = [], []
    for row in rows:
        place = {"target": row["feature"], "layer": row["layer"]}
        gain = "" if row["layer"].startswith("input") else with_interval(row, "over_input")
        scores = {"score": _score(row, 3), "gain on input [95%]": gain}
        scores["untrained"] = number(row["untrained"], 3)
        scores["chance"] = number(row["chance"]) if row["is_class"] else ""
        linear.append(place | scores)
        if "nonlinear" in row:
            scores = {"score": number(row["nonlinear"], 3)}
            scores |= {k: number(row[f"nonlinear_{k}"], 3) for k in ("untrained", "control")}
            scores["selectivity [95%]"] = with_interval(row, "selectivity")
            nonlinear.append(place | scores)
    blocks = [table_of(f"{policy}: a linear probe", linear, _terms(rows, ""))]
    if nonlinear:
        terms = {
            "control": "the score on a random function of the observation",
            "selectivity": "how far the target's score is above that, and above a guess",
        }
        blocks.append(table_of(f"{policy}: a small nonlinear probe", nonlinear, terms))
    return blocks


def draw_heatmap(cells: pd.DataFrame) -> "Figure":
    cells = pd.DataFrame(map(_scored, cells.to_dict("records")))
    policies, targets = list(cells["policy"].unique()), list(cells["feature"].unique())
    by_policy = cells.groupby("policy", sort=False)["layer"].unique()
    layers = list(dict.fromkeys(np.concatenate(sorted(by_policy, key=len, reverse=True))))
    title = "How well a linear probe reads each target from each layer"
    # The colour bar takes an inch, however few the panels.
    height = 1.15 + 0.24 * len(policies) + 1 / len(targets)
    figure, all_axes = panels(len(targets), height=height, title=title)
    for axes, target in zip(all_axes, targets, strict=True):
        own = cells[cells["feature"] == target]
        rows = own.pivot(index="policy", columns="layer", values="score")
        values = rows.reindex(index=policies, columns=layers).to_numpy(float)
        image = axes.imshow(values, "viridis", vmin=0, vmax=1, aspect="auto")
        for y, x in np.argwhere(np.isfinite(values)):
            colour = "black" if values[y, x] > 0.6 else "white"
            text, size = number(values[y, x]), 9 if len(layers) < 9 else 6
            axes.text(x, y, text, ha="center", va="center", size=size, color=colour)
        axes.set_xticks(range(len(layers)), layers, rotation=30, ha="right")
        axes.set_yticks(range(len(policies)), policies)
        axes.set_title(f"{target} (accuracy)" if own["is_class"].any() else target)
    label = "test score" if cells["is_class"].any() else "test R²"
    figure.colorbar(
        image, ax=all_axes, label=label, location="bottom", shrink=0.6, aspect=30, pad=0.01
    )
    return figure


@dataclass(frozen=True, repr=False)
class ProbeResult(Result):
    """What each layer decodes, in `cells`.

    Attributes:
        next_steps: For targets that a layer decodes, the directions that test whether it is used.
        commands: Those tests as command lines, where the command line asked for this.
    """

    kind = "probe"
    run: Run
    cells: pd.DataFrame
    next_steps: tuple[NextStep, ...] = ()
    commands: tuple[str, ...] | None = None

    def tables(self) -> dict[str, pd.DataFrame]:
        return {PROBE_FILE: self.cells}

    def describe(self) -> list[Block]:
        groups = self.cells.groupby("policy", sort=False)
        rest = [block for policy, cells in groups for block in _every_layer(policy, cells)]
        layers = self.cells[self.cells["layer"] != "privileged"]
        if layers["layer"].str.startswith("input").all():
            lead = Block("lead", "No layer of a network was probed, only what goes into it.")
            return [lead, *provenance(self.run), *rest]
        best = best_layers(layers.to_dict("records"), self.run.settings["seeds"])
        return [*_answer(best), *provenance(self.run), *as_detail(rest)]

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        purpose = "To see whether the policy uses it"
        return [
            Suggestion(
                purpose, command, (step.policy,), ("--layer", step.layer, "--direction", name)
            )
            for step in self.next_steps
            for command, name in (("steer", step.steer), ("ablate", step.ablate))
        ]

    def findings(self) -> dict[str, object]:
        steps = {"next_steps": [step._asdict() for step in self.next_steps]}
        return {**steps, **({} if self.commands is None else {"commands": self.commands})}

    def figures(self) -> Figures:
        return {"probe-accuracy-heatmap": lambda: draw_heatmap(self.cells)}
