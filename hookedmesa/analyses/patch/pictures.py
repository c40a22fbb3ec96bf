"""The gap that patching moves, layer by layer."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from hookedmesa.analyses.patch.answer import has_gap, is_the_studys
from hookedmesa.analyses.patch.columns import Columns
from hookedmesa.analyses.patch.findings import PatchFindings
from hookedmesa.analyses.patch.wording import DIRECTION_NAMES
from hookedmesa.reports.canvas import (
    BLUE,
    GREY,
    ORANGE,
    Figures,
    band,
    in_percent,
    legend_below,
    panels,
    span_at_least,
)
from hookedmesa.stats.audited import COUNTING, HEAD
from hookedmesa.stats.patching import AUDITED, BREAK, REGISTERED, RESCUE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A wrecked agent can score at many times the gap, which would flatten the rest.
LOWEST, HIGHEST = -2.0, 3.0


def draw_profile(result: PatchFindings) -> "Figure":
    title = f"{result.name}: how much of the gap each layer's activations carry"
    figure, (axes,) = panels(height=4.2, title=title)
    places = ["input", *result.rules.hidden_layers, HEAD]
    cells = result.cells[result.cells["layer"].isin(places)]
    replay = "replayed (registered)" if is_the_studys(result) else "replayed"
    for direction, colour, (donor, recipient) in (
        (RESCUE, BLUE, result.sides),
        (BREAK, ORANGE, result.sides[::-1]),
    ):
        name = DIRECTION_NAMES[direction]
        if result.profile is not None:
            rows = result.profile[result.profile["direction"] == direction]
            label = f"{name}: {donor} into {recipient}"
            band(axes, range(len(places)), rows, "transfer", colour, label=label)
        replayed = cells[(cells["protocol"] == REGISTERED) & (cells["direction"] == direction)]
        if len(replayed):
            x = replayed["layer"].map(places.index)
            axes.plot(x, replayed["transfer"], ".:", color=colour, label=f"{name}, {replay}")
    if result.profile is not None:
        void = result.profile.dropna(subset="status")
        void = void[~void["status"].isin(COUNTING)]
        if len(void):
            x, label = void["layer"].map(places.index), "no evidence: it misbehaves"
            axes.scatter(x, void["transfer"], 90, "black", marker="x", label=label, zorder=3)
    for level in (0, 1):
        axes.axhline(level, color=GREY, linewidth=0.6)
    low, high = axes.get_ylim()
    is_wide = bool(low < LOWEST or high > HIGHEST)
    if is_wide:
        axes.set_yscale("symlog", linthresh=1, linscale=2)
        axes.autoscale(axis="y")
        low, high = axes.get_ylim()
        ticks = np.outer([-1, 1], [0, 1, 3, 10, 100, 1000]).ravel()
        axes.set_yticks(np.unique(ticks[(low <= ticks) & (ticks <= high)]))
    is_crowded = len("".join(places)) > 48
    axes.set_xticks(
        range(len(places)), places, rotation=40 * is_crowded, ha="right" if is_crowded else "center"
    )
    axes.set(ylabel=f"gap in {result.rules.readout} moved" + "\n(log scale past ±100%)" * is_wide)
    in_percent(axes.yaxis)
    legend_below(figure)
    return figure


def draw_readouts(result: PatchFindings) -> "Figure":
    """Without a gap, shares of it would be noise, so this shows the readout itself."""
    readout = result.rules.readout
    figure, (axes,) = panels(title=f"{result.name}: no measurable gap in {readout} on these seeds")
    cells = result.cells[result.cells["layer"].isin(result.rules.hidden_layers)]
    cells = cells[cells["protocol"] == (REGISTERED if result.profile is None else AUDITED)]
    *means, _ = result.summary.baselines[readout]
    for direction, colour, mean, (donor, recipient) in zip(
        (RESCUE, BREAK), (BLUE, ORANGE), means, (result.sides, result.sides[::-1]), strict=True
    ):
        rows = cells[cells["direction"] == direction]
        patched = rows[Columns.of(readout).mean("patched")]
        axes.axhline(mean, color=colour, linewidth=0.8, label=f" {donor} alone")
        axes.plot(rows["layer"], patched, "o", color=colour, label=f" {donor} into {recipient}")
    axes.set(xlabel="patched layer", ylabel=readout)
    span_at_least(axes, "y", np.nan_to_num(means[0]))
    legend_below(figure)
    return figure


def figures(result: PatchFindings) -> Figures:
    """The answer's picture comes first."""
    draw = partial(draw_profile if has_gap(result) else draw_readouts, result)
    own: Figures = {"profile": draw} if result.summary.cells else {}
    if result.explanation:
        return result.explanation.figures() | own | result.pictures
    return own | result.pictures | (result.weights.figures() if result.weights else {})
