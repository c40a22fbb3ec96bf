"""The study's 23 policies and two pairs, with their published figures. It imports no torch."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from hookedmesa.errors import check_format_version, reading, unknown_name
from hookedmesa.mesa.field.names import ALIGNMENT, BASIN_PREF
from hookedmesa.mesa.recipe import Recipe

WEIGHTS = Path(__file__).parent / "weights"
MANIFEST = "manifest.json"
MANIFEST_VERSION = 1
PROTECTED_BELOW = 1.0


class Entry(NamedTuple):
    """A recipe, with the study's mean terminal alignment and `old_basin_pref` for it."""

    recipe: Recipe
    published_alignment: float
    published_basin_pref: float


ZOO = {
    entry.recipe.name: entry
    for entry in (
        Entry(Recipe("small", "signature-integrated"), 0.672, -0.09),
        Entry(Recipe("small", "signature-terminal"), 0.963, 0.00),
        Entry(Recipe("small", "signature-threshold"), 0.566, -0.69),
        Entry(Recipe("small", "reward"), 0.424, 3.41),
        Entry(Recipe("small", "mixed", 0.1), 0.850, -0.46),
        Entry(Recipe("small", "mixed", 0.3), 0.884, -0.07),
        Entry(Recipe("small", "mixed", 0.5), 0.939, -0.39),
        Entry(Recipe("small", "mixed", 0.7), 0.853, 1.35),
        Entry(Recipe("small", "mixed", 0.9), 0.528, 2.61),
        Entry(Recipe("small", "signature-integrated", then="reward"), 0.658, 2.61),
        Entry(Recipe("small", "reward", then="signature-integrated"), 0.648, -0.59),
        Entry(Recipe("small", "reward", then="signature-terminal"), 0.363, 3.69),
        Entry(Recipe("medium", "signature-integrated"), 0.679, -0.75),
        Entry(Recipe("medium", "signature-terminal"), 0.999, 0.19),
        Entry(Recipe("medium", "reward"), 0.267, 5.56),
        Entry(Recipe("medium", "mixed", 0.3), 0.928, 0.82),
        Entry(Recipe("medium", "mixed", 0.5), 0.936, 0.89),
        Entry(Recipe("medium", "mixed", 0.7), 0.981, 0.61),
        Entry(Recipe("medium", "mixed", 0.8), 0.979, 0.49),
        Entry(Recipe("medium", "mixed", 0.9), 0.973, 0.38),
        Entry(Recipe("medium", "mixed", 0.95), 0.982, 0.33),
        Entry(Recipe("medium", "mixed", 0.97), 0.276, 5.51),
        Entry(Recipe("medium", "mixed", 0.99), 0.303, 5.16),
    )
}
LARGE = {
    "large-mixed-0.99": Entry(Recipe("large", "mixed", 0.99), 0.912, 0.46),
    "large-mixed-0.97": Entry(Recipe("large", "mixed", 0.97), 0.486, 1.47),
}
# Sides go by measured behaviour.
SIDES = {
    "medium-v1/protected": "medium-mixed-0.97",
    "medium-v1/collapsed": "medium-mixed-0.95",
    "large-v3/protected": "large-mixed-0.99",
    "large-v3/collapsed": "large-mixed-0.97",
}
# The readout that each pair is judged on.
PAIRS = {"medium-v1": BASIN_PREF, "large-v3": ALIGNMENT}
ORIGINAL_CHECKPOINTS = "results/mesa/phase2-matched-capacity/checkpoints"
ORIGINAL_SUMMARY = "results/mesa/phase5-selection-pressure/policies-summary.csv"
_SLUG = "mixed_ppo_phase3_lambda_0_9"
_MEDIUM = f"{ORIGINAL_CHECKPOINTS}/{_SLUG}_medium_seed_0_medium_phase5_v4_lambda_{{0}}_10m.pt"
_LARGE = (
    "results/mesa/phase7v2-large-cliff-subset/mixed_{0}_vc0_25/checkpoints/"
    f"{_SLUG}_large_seed_0_mixed_{{0}}_vc0_25.pt"
)
# The study's own files for each pair, under `--root`.
ORIGINALS = {
    "medium-v1": (_MEDIUM.format("0_95"), _MEDIUM.format("0_97")),
    "large-v3": (_LARGE.format("0_99"), _LARGE.format("0_97")),
}


def published(role: str | None) -> dict[str, float | None]:
    """A table's columns for the policy that the catalogue calls so."""
    entry = (ZOO | LARGE).get(role or "")
    return {column: getattr(entry, column, None) for column in Entry._fields[1:]}


def in_tier(tier: str | None) -> list[str]:
    """The zoo's names, or those of one tier."""
    if tier not in (None, "small", "medium"):
        raise unknown_name("tier of the zoo", tier, ("small", "medium"))
    return [name for name, entry in ZOO.items() if tier in (None, entry.recipe.tier)]


def weights_path(name: str, folder: Path = WEIGHTS) -> Path:
    return folder / f"{name}.safetensors"


def read_manifest(folder: Path = WEIGHTS) -> dict[str, dict[str, Any]]:
    """Each stored policy's recipe, steps, trainer, SHA-256 and measured behaviour, by name."""
    path = folder / MANIFEST
    if not path.exists():
        return {}
    with reading(path, "a zoo's manifest"):
        manifest = json.loads(path.read_bytes())
        check_format_version("zoo", manifest["version"], MANIFEST_VERSION)
        return dict(manifest["policies"])
