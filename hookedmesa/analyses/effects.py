"""What edits do to a policy's readouts, against the same seeds without them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hookedmesa.analyses.failures.criteria import known_criterion
from hookedmesa.analyses.watch.picks import Scores
from hookedmesa.analyses.watch.playback import ShownAgent, Units
from hookedmesa.analyses.watch.replays import Replays, by_seed, edited_replays, typical_replays
from hookedmesa.envs.record import Readouts
from hookedmesa.episodes.arms import Arm
from hookedmesa.episodes.sweep import baseline, sweep
from hookedmesa.episodes.trial import Trial
from hookedmesa.interventions.intervention import Intervened, Intervention
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.reports.document import amounts, with_interval
from hookedmesa.stats.bootstrap import allowing_undefined, mean_with_interval
from hookedmesa.stats.ratios import ALPHA, Estimate, differs, fewest_seeds


class Edited(NamedTuple):
    """An edit's episodes. `scores` is the judged readout, which is NaN where an episode failed."""

    arm: Sequence[Intervention]
    readouts: Readouts
    scores: Scores


# By the name that the viewer gives it: an edit, and what it does in a sentence.
Watched = dict[str, tuple[Edited, str]]


class Experiment:
    """Runs edits of a policy on a trial. `before` has its scores without any."""

    def __init__(
        self, policy: HookedMesaPolicy, trial: Trial, unedited: Readouts | None = None
    ) -> None:
        self.policy, self.trial = policy, trial
        self.unedited = unedited or baseline(policy, trial)
        self.before = self.unedited[trial.judged_on]
        self.baseline = float(self.before.mean())

    def run(self, edits: Iterable[tuple[str, Sequence[Intervention]]], label: str) -> list[Edited]:
        """An episode that fails gets a note, with its seed and the words beside its edit."""
        name, readout = self.policy.info.name, self.trial.judged_on
        arms = [Arm(interventions=edit, name=f"{name} {words}") for words, edit in edits]
        runs = sweep(self.policy, arms, self.trial, tolerant=True, label=label)
        return [Edited(a.interventions, r, r[readout]) for a, r in zip(arms, runs, strict=True)]

    def columns(self, edited: Edited, among: int = 1) -> dict[str, float]:
        """`effect` is the paired change in the trial's readout, and each judged one has columns
        too. It `is_clear` if it is neither rounding, nor chance for one `among` so many. It leaves
        out the episodes that `failed`."""
        after, judged, columns = edited.readouts, self.trial.env.judged, dict[str, float]()
        names = {"effect": self.trial.judged_on} | {f"effect_{name}": name for name in judged}
        for prefix, name in names.items():
            changes = (after[name] - self.unedited[name])[np.isfinite(after[name])]
            estimate = mean_with_interval(changes) if len(changes) > 1 else (math.nan,) * 3
            columns |= Estimate(*estimate).columns(prefix)
        with allowing_undefined():
            columns |= {f"mean_{name}": float(np.nanmean(after[name])) for name in judged}
        ran, alpha = np.isfinite(edited.scores), ALPHA / max(among, 1)
        is_clear = excludes_zero(columns) and int(ran.sum()) >= fewest_seeds(alpha)
        is_clear = is_clear and differs(self.before[ran], edited.scores[ran], alpha)
        return columns | {"is_clear": is_clear, "failed": int((~ran).sum())}

    def _players(self, plain: str, edits: Watched) -> list[ShownAgent]:
        players, plain_run = [], Edited([], self.unedited, self.before)
        for name, (edited, role) in {plain: (plain_run, ""), **edits}.items():
            agent = Intervened(self.policy, edited.arm, name)
            players.append(ShownAgent(agent, role, by_seed(self.trial.seeds, edited.scores), 0))
        return players

    def typical(self, plain: str, edits: Watched) -> list[Replays]:
        """For the viewer: the edits beside the policy by itself, which is called `plain`."""
        return typical_replays(self.trial, self._players(plain, edits), known_criterion(self.trial))

    def clearest(self, plain: str, edits: Watched, shows: str, units: Units) -> list[Replays]:
        """The same, opening on the seed that sets the first edit furthest from all the rest."""
        first, *others = (own.scores for own, _ in edits.values())
        sign = np.sign((first - self.before).mean())
        clarity = np.min([sign * (first - other) for other in (self.before, *others)], axis=0)
        players, criterion = self._players(plain, edits), known_criterion(self.trial)
        return edited_replays(self.trial, players, clarity, shows, units, criterion)


def excludes_zero(row: Any) -> bool:
    return bool(row["effect_low"] > 0 or row["effect_high"] < 0)


def effect_text(row: Any) -> str:
    """For a table, from a row of `Experiment.columns`."""
    failed = f" ({row['failed']:.0f} failed)" if row["failed"] else ""
    return with_interval(row, "effect", 3) + failed


def change_text(row: Any, mean: float) -> str:
    """For a sentence, from such a row and the `mean` readout without the edit."""
    return f"changes {row['readout']} by {with_interval(row, 'effect', 3)}, from {amounts(mean)[0]}"


def failure_text(deed: str, failed: float, seeds: object, others: int = 0) -> str:
    """Of an edit under which episodes failed, and of how many `others` did the same."""
    also = f", and some fail under {others} more" if others else ""
    said = f"{deed} makes {failed:.0f} of {seeds} episodes fail or reach NaN{also}."
    return said if failed == seeds and not others else f"{said} Effects leave those episodes out."
