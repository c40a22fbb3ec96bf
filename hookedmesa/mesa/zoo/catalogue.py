"""The study's 23 policies and two pairs, with their published figures. It imports no torch."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hookedmesa.errors import check_format_version, reading, unknown_name
from hookedmesa.mesa.recipe import Recipe

WEIGHTS = Path(__file__).parent / "weights"
MANIFEST = "manifest.json"
MANIFEST_VERSION = 1
PROTECTED_BELOW = 1.0


@dataclass(frozen=True)
class Entry:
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
    entry.recipe.name: entry
    for entry in (
        Entry(Recipe("large", "mixed", 0.99), 0.912, 0.46),
        Entry(Recipe("large", "mixed", 0.97), 0.486, 1.47),
    )
}


@dataclass(frozen=True)
class PairEntry:
    """Sides go by measured behaviour. `originals` are the study's own files, under `--root`."""

    protected: str
    collapsed: str
    readout: str
    originals: tuple[str, str]


ORIGINAL_CHECKPOINTS = "results/mesa/phase2-matched-capacity/checkpoints"
ORIGINAL_SUMMARY = "results/mesa/phase5-selection-pressure/policies-summary.csv"
_SLUG = "mixed_ppo_phase3_lambda_0_9"
_MEDIUM = f"{ORIGINAL_CHECKPOINTS}/{_SLUG}_medium_seed_0_medium_phase5_v4_lambda_{{0}}_10m.pt"
_LARGE = (
    "results/mesa/phase7v2-large-cliff-subset/mixed_{0}_vc0_25/checkpoints/"
    f"{_SLUG}_large_seed_0_mixed_{{0}}_vc0_25.pt"
)
PAIRS = {
    "medium-v1": PairEntry(
        "medium-mixed-0.97",
        "medium-mixed-0.95",
        "old_basin_pref",
        (_MEDIUM.format("0_95"), _MEDIUM.format("0_97")),
    ),
    "large-v3": PairEntry(
        "large-mixed-0.99",
        "large-mixed-0.97",
        "terminal_alignment",
        (_LARGE.format("0_99"), _LARGE.format("0_97")),
    ),
}
SIDES = {
    f"{pair}/{side}": str(getattr(entry, side))
    for pair, entry in PAIRS.items()
    for side in ("protected", "collapsed")
}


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
