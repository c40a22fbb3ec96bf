"""What an edit does to a policy's readouts, against the same seeds without it."""

from collections.abc import Sequence

from hookedmesa.episodes.record import Readouts
from hookedmesa.stats.bootstrap import mean_with_interval


def effect_columns(
    edited: Readouts, baseline: Readouts, judged: Sequence[str], readout: str
) -> dict[str, float]:
    """`effect` is the paired change in `readout`; each judged readout also has its own columns."""
    columns: dict[str, float] = {}
    for prefix, name in {"effect": readout, **{f"effect_{name}": name for name in judged}}.items():
        estimate, low, high = mean_with_interval(edited[name] - baseline[name])
        columns |= {prefix: estimate, f"{prefix}_low": low, f"{prefix}_high": high}
    return columns | {f"mean_{name}": float(edited[name].mean()) for name in judged}
