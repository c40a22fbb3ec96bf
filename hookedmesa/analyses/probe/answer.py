"""The short view of probing: for each target, the layer that decodes it best."""

from typing import Any

import pandas as pd

from hookedmesa.policy.sites import is_critics
from hookedmesa.reports.document import Block, listing, meanings, number, table

MOST_ROWS = 12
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


def _beats(row: Any) -> str:
    if not row["score_low"] > row["chance"]:
        return NEITHER
    gain = "delta_accuracy_vs_input_low" if row["is_class"] else "delta_r2_vs_input_low"
    return INPUT if row[gain] > 0 else GUESS


def _sentence(best: list[Any]) -> str:
    found = {how: [row["feature"] for row in best if _beats(row) == how] for how in _READS}
    if len({row["policy"] for row in best}) > 1:
        return (
            f"A linear probe reads the target from a layer in {len(best) - len(found[NEITHER])} of "
            f"{len(best)} cases, and in {len(found[INPUT])} better than from the policy's input."
        )
    parts = [_READS[how].format(listing(targets)) for how, targets in found.items() if targets]
    return f"From the layers of {best[0]['policy']}, a probe reads {'. It reads '.join(parts)}."


def describe(cells: pd.DataFrame) -> list[Block]:
    """`cells` come from `with_scores`."""
    best = _best_layers(cells)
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
        untrained = row["accuracy_untrained" if row["is_class"] else "r2_untrained"]
        rows.append(
            (
                *[row["policy"]] * several,
                *(row["feature"], row["layer"], " ".join([number(row["score"]), *flags])),
                *(number(untrained), _beats(row)),
                *([number(row["nonlinear"])] if "nonlinear" in row else []),
            )
        )
    header = [*["policy"] * several, "target", "layer", "score", "untrained", "beats"]
    title = f"The first {len(shown)} of {len(best)}" * (len(best) > len(shown))
    terms |= meanings(*(row["feature"] for row in shown))
    return [
        Block("lead", f"{_sentence(best)} That does not show that a policy uses it."),
        table(title, header + ["nonlinear"] * ("nonlinear" in cells), rows, terms),
    ]
