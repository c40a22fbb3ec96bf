"""Probe accuracy by policy, layer and target, and the tests to run next."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from hookedmesa.analyses.probe.concepts import PATTERN
from hookedmesa.directions.targets import Target
from hookedmesa.policy.sites import ACTION, is_critics
from hookedmesa.reports.canvas import Figures, panels
from hookedmesa.reports.document import (
    Block,
    Suggestion,
    as_detail,
    listing,
    meanings,
    number,
    table,
    with_interval,
)
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class NextStep(NamedTuple):
    """`policy` is a position among those that were probed. The last two are directions' names."""

    policy: int
    target: str
    layer: str
    steer: str
    ablate: str


def with_scores(cells: pd.DataFrame) -> pd.DataFrame:
    """With `score`, which is balanced accuracy for classes and else R², and a guess's `chance`."""
    scored = cells.assign(score=cells["r2_test"], score_low=cells["r2_test_low"])
    if "chance" not in cells:
        return scored.assign(chance=0.0, is_class=False)
    is_class = cells["chance"].notna()
    return scored.assign(
        score=cells["balanced_accuracy"].where(is_class, cells["r2_test"]),
        score_low=cells["balanced_accuracy_low"].where(is_class, cells["r2_test_low"]),
        chance=cells["chance"].fillna(0.0),
        is_class=is_class,
    )


def _one_direction(spec: str, target: Target) -> str:
    if target.values.shape[1] == 1:
        return f"probe:{spec}:{PATTERN}"
    if target.classes and "=" not in spec:
        return f"probe:{spec.removesuffix(':class')}={target.classes[-1]}:{PATTERN}"
    return f"probe:{spec}:1:{PATTERN}"


def next_steps(
    position: int,
    rows: Sequence[Mapping[str, object]],
    specs: Mapping[str, str],
    targets: Mapping[str, Target],
) -> Iterator[NextStep]:
    """For each target with a name, the actor's layer that decodes it best, if one beats a guess."""
    cells = with_scores(pd.DataFrame(list(rows)))
    inside = [not (is_critics(n) or n.startswith("input") or n == ACTION) for n in cells["layer"]]
    decoded = cells[inside].query("score_low > chance")
    for name, own in decoded[decoded["feature"].isin(list(specs))].groupby("feature", sort=False):
        spec, layer = specs[str(name)], own["layer"].iloc[own["score"].argmax()]
        steered = _one_direction(spec, targets[str(name)])
        yield NextStep(position, str(name), layer, steered, f"probe:{spec}:{PATTERN}")


MOST_ROWS = 12
# An untrained network that is within this of the score does about as well.
ABOUT_AS_WELL = 0.02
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


def _best_layers(cells: pd.DataFrame) -> list[Any]:
    """The actor's, if any was probed. A controller has no layers."""
    layers = cells[cells["layer"] != "privileged"].to_dict("records")
    best: dict[tuple[str, str], Any] = {}
    for row in layers:
        key = row["policy"], row["feature"]
        best[key] = max(best.get(key, row), row, key=_standing)
    return list(best.values())


def _standing(row: Any) -> tuple[bool, bool, float]:
    layer = row["layer"]
    return not layer.startswith("input"), not is_critics(layer), row["score"]


def _column(row: Any, name: str) -> str:
    return name.format("accuracy" if row["is_class"] else "r2")


def _beats(row: Any) -> str:
    if not row["score_low"] > row["chance"]:
        return NEITHER
    return INPUT if row[_column(row, "delta_{}_vs_input_low")] > 0 else GUESS


def _against_untrained(row: Any) -> str | None:
    """What can be said, unless training clearly helps."""
    gain = _column(row, "delta_{}_vs_untrained")
    if _beats(row) == NEITHER or np.isnan(row[gain]):
        return None
    if row[gain] <= ABOUT_AS_WELL:
        return "does about as well"
    return None if row[f"{gain}_low"] > 0 else "is not clearly worse"


def _sentence(best: list[Any]) -> str:
    found = {how: [row["feature"] for row in best if _beats(row) == how] for how in _READS}
    untrained: dict[str, list[str]] = {}
    for row in best:
        if how := _against_untrained(row):
            untrained.setdefault(how, []).append(row["feature"])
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


def _short_view(cells: pd.DataFrame) -> list[Block]:
    """`cells` come from `with_scores`."""
    best = _best_layers(cells)
    if all(row["layer"].startswith("input") for row in best):
        return [Block("lead", "No layer of a network was probed, only what goes into it.")]
    shown, several = best[:MOST_ROWS], len({row["policy"] for row in best}) > 1
    scales = sorted({"balanced accuracy" if row["is_class"] else "R²" for row in shown})
    terms = {
        "score": f"{' or '.join(scales)} on held-out episodes, at the best layer; 1 is perfect",
        "untrained": "the score of an untrained network of the same shape",
        "beats": "with 95% confidence: the same probe on the input, only a guess, or neither",
    }
    rows = []
    for row in shown:
        flags = dict(mark for name, mark in _FLAGS.items() if row[name] is True)
        terms |= flags
        untrained = row[_column(row, "{}_untrained")]
        score, nonlinear = " ".join([number(row["score"]), *flags]), number(row.get("nonlinear"))
        cell = row["policy"], row["feature"], row["layer"]
        rows.append((*cell, score, number(untrained), _beats(row), nonlinear))
    header = ("policy", "target", "layer", "score", "untrained", "beats", "nonlinear")
    kept = slice(0 if several else 1, None if "nonlinear" in cells else -1)
    title = f"The first {len(shown)} of {len(best)}" if len(best) > len(shown) else ""
    terms |= meanings(*(row["feature"] for row in shown))
    return [
        Block("lead", f"{_sentence(best)} That does not show that a policy uses it."),
        table(title, header[kept], [row[kept] for row in rows], terms),
    ]


def _tables(policy: str, cells: pd.DataFrame) -> list[Block]:
    """Numbers, classes and the nonlinear probe, each target's layers together."""
    numbers, classes, nonlinear = [], [], []
    for _, group in cells.groupby("feature", sort=False):
        for row in group.to_dict("records"):
            place = row["feature"], row["layer"]
            gain, untrained = _column(row, "delta_{}_vs_input"), _column(row, "{}_untrained")
            gained = "" if row["layer"].startswith("input") else with_interval(row, gain)
            linear = (*place, number(row["score"], 3), gained, number(row[untrained], 3))
            if row["is_class"]:
                classes.append((*linear, number(row["chance"])))
            else:
                numbers.append((*linear, "".join(m for n, (m, _) in _FLAGS.items() if row[n])))
            if "nonlinear" in row:
                scores = (number(row[f"nonlinear{n}"], 3) for n in ("", "_untrained", "_control"))
                nonlinear.append((*place, *scores, with_interval(row, "selectivity")))
    gain, small = "gain on input [95%]", f"{policy}: a small nonlinear probe"
    each: list[tuple[str, tuple[str, ...], Sequence[Sequence[str]]]] = [
        (policy, ("R2", gain, "untrained", "flag"), numbers),
        (f"{policy}: classes", ("accuracy", gain, "untrained", "chance"), classes),
        (small, ("score", "untrained", "control", "selectivity [95%]"), nonlinear),
    ]
    return [table(title, ("target", "layer", *more), rows) for title, more, rows in each if rows]


def _every_layer(all_cells: pd.DataFrame) -> list[Block]:
    """Every layer's row. `all_cells` come from `with_scores`."""
    blocks = [Block("heading", "How well a linear probe decodes each target, on held-out episodes")]
    for policy, cells in all_cells.groupby("policy", sort=False):
        blocks += _tables(str(policy), cells)
    legend = ["'untrained' is an untrained network of the same shape, on the same states."]
    if not all_cells["is_class"].all():
        legend.append("O: training R2 is over 0.15 higher. S: shuffled targets score over 0.05.")
    if all_cells["is_class"].any():
        legend.append("Accuracy is balanced: each class counts alike.")
    if "nonlinear" in all_cells:
        legend.append(
            "'control' is the nonlinear probe's score on a random function of the observation, "
            "and selectivity is how far the target's score is above it and above a guess."
        )
    return [*blocks, Block("text", " ".join(legend))]


def _python_calls(steps: Sequence[NextStep], run: Run) -> list[Block]:
    """The Python that tests whether the policy uses what was decoded."""
    if not steps:
        return []
    lines = ["To see whether the policy uses it, with the same environment and options:"]
    for step in steps:
        whose = f"  # {run.names[step.policy]}" if len({s.policy for s in steps}) > 1 else ""
        lines.append(f"steer(policy, {step.steer!r}, layer={step.layer!r}){whose}")
        lines.append(f"ablate(policy, directions=[{step.ablate!r}], layer={step.layer!r}){whose}")
    return [Block("text", line) for line in lines]


def draw_heatmap(cells: pd.DataFrame) -> "Figure":
    cells = with_scores(cells)
    policies, targets = list(cells["policy"].unique()), list(cells["feature"].unique())
    deepest_first = sorted(
        cells.groupby("policy", sort=False)["layer"].unique(), key=len, reverse=True
    )
    layers = list(dict.fromkeys(layer for own in deepest_first for layer in own))
    title = "How well a linear probe reads each target from each layer"
    # The colour bar takes an inch, however few the panels.
    height = 1.15 + 0.24 * len(policies) + 1 / len(targets)
    figure, all_axes = panels(len(targets), height=height, title=title)
    for axes, target in zip(all_axes, targets, strict=True):
        rows = cells[cells["feature"] == target].pivot(
            index="policy", columns="layer", values="score"
        )
        values = rows.reindex(index=policies, columns=layers).to_numpy(float)
        image = axes.imshow(values, "viridis", vmin=0, vmax=1, aspect="auto")
        for y, x in np.argwhere(np.isfinite(values)):
            colour = "black" if values[y, x] > 0.6 else "white"
            text, size = number(values[y, x]), 9 if len(layers) < 9 else 6
            axes.text(x, y, text, ha="center", va="center", size=size, color=colour)
        axes.set_xticks(range(len(layers)), layers, rotation=30, ha="right")
        axes.set_yticks(range(len(policies)), policies)
        is_class = cells.loc[cells["feature"] == target, "is_class"].any()
        axes.set_title(f"{target} (accuracy)" if is_class else target)
    label = "test score" if cells["is_class"].any() else "test R²"
    figure.colorbar(
        image, ax=all_axes, label=label, location="bottom", shrink=0.6, aspect=30, pad=0.01
    )
    return figure


PROBE_FILE = "axis-a-probe-accuracy.csv"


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
        calls = _python_calls(self.next_steps, self.run) if self.commands is None else []
        cells = with_scores(self.cells)
        short, rest = _short_view(cells), [*_every_layer(cells), *calls]
        return [*short, *provenance(self.run), *(as_detail(rest) if len(short) > 1 else rest)]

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
