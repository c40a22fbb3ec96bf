"""What an edit does to a policy's readouts, against the same seeds without it."""

from hookedmesa.envs.record import Readouts
from hookedmesa.episodes.trial import Trial
from hookedmesa.stats.bootstrap import mean_with_interval


def effect_columns(edited: Readouts, baseline: Readouts, trial: Trial) -> dict[str, float]:
    """`effect` is the paired change in the trial's readout. Each judged one has columns too."""
    judged, columns = trial.env.judged, dict[str, float]()
    for prefix, name in {"effect": trial.judged_on, **{f"effect_{n}": n for n in judged}}.items():
        estimate, low, high = mean_with_interval(edited[name] - baseline[name])
        columns |= {prefix: estimate, f"{prefix}_low": low, f"{prefix}_high": high}
    return columns | {f"mean_{name}": float(edited[name].mean()) for name in judged}
