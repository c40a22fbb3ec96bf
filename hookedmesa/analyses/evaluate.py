"""`evaluate`: the readouts of one policy, and of several on the same seeds."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, overload

import numpy as np
import pandas as pd

from hookedmesa.analyses.common import by_name, by_policy, describe_run, joined_runs, listed
from hookedmesa.analyses.failures.criteria import (
    Criterion,
    Failed,
    FailureSource,
    criterion_for,
    users_criterion,
)
from hookedmesa.analyses.rates import RATE, failure_columns, share_of
from hookedmesa.analyses.watch.picks import scored_by_all, typical
from hookedmesa.analyses.watch.playback import ShownAgent
from hookedmesa.analyses.watch.replays import Replays, by_seed, typical_replays
from hookedmesa.envs.record import Readouts
from hookedmesa.envs.recorded import NAME as RECORDING
from hookedmesa.episodes.arms import Arm
from hookedmesa.episodes.endings import play
from hookedmesa.episodes.trial import Trial, TrialOptions, prepare_agents
from hookedmesa.errors import check_count, option
from hookedmesa.formats.sources import PolicySource
from hookedmesa.interventions.intervention import Agent, Intervened, unwrapped
from hookedmesa.policy.names import distinct
from hookedmesa.reports.canvas import BLUE, Figures, bars, panels, span_at_least
from hookedmesa.reports.document import (
    Block,
    Suggestion,
    amounts,
    as_detail,
    listing,
    meanings,
    share_with_interval,
    table,
    with_interval,
)
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.reports.viewer.scenes import Replayable
from hookedmesa.stats.bootstrap import mean_with_interval
from hookedmesa.stats.ratios import ALPHA, Estimate, differs, fewest_seeds, mean_estimate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_POLICIES, MOST_FOR_ALL_PAIRS, MOST_RANKED, MOST_SHOWN = 64, 4, 16, 4


@dataclass(frozen=True, repr=False)
class Evaluation(Result):
    """One policy's episodes. `readouts` has, by name, a value for each of `seeds`.

    Attributes:
        criterion: What counts as a failure. None if nothing tells failures apart.
        failed: Whether each episode is one, or else None.
    """

    kind = "eval"
    run: Run
    env_name: str
    seeds: list[int]
    readouts: Readouts
    judged_on: str = field(default="return", kw_only=True)
    direction: int | None = field(default=1, kw_only=True)
    replays: Sequence[Replayable] = field(default=(), kw_only=True)
    criterion: Criterion | None = field(default=None, kw_only=True)
    failed: Failed | None = field(default=None, kw_only=True)

    @property
    def failure_rate(self) -> dict[str, float | None]:
        """`failure_rate`, with its 95% interval."""
        return failure_columns(self.failed)

    @property
    def means(self) -> pd.DataFrame:
        """A row for each readout, with its 95% interval."""
        rows = [(name, *mean_with_interval(values)) for name, values in self.readouts.items()]
        return pd.DataFrame(rows, columns=["readout", "mean", "mean_low", "mean_high"])

    def tables(self) -> dict[str, pd.DataFrame]:
        episodes = pd.DataFrame({"seed": self.seeds} | self.readouts)
        return {"episodes.csv": episodes, "means.csv": self.means}

    def findings(self) -> dict[str, object]:
        found = {"seeds": self.seeds, "readouts": self.readouts, "means": self.means}
        return found | self.failure_rate | {"failure": self.criterion and self.criterion.to_json()}

    def describe(self) -> list[Block]:
        means = {r["readout"]: with_interval(r, "mean", 3) for r in self.means.to_dict("records")}
        lead = f"{self._name} has a mean {self.judged_on} of {means[self.judged_on]} {self.scope}."
        if self.criterion:
            rate = share_with_interval(self.failure_rate, RATE)
            lead += f" It {self.criterion.verb} in {rate} of episodes. {self.criterion.meaning}"
        rows = [
            (name, means[name], *amounts(v.min(), v.max())) for name, v in self.readouts.items()
        ]
        shown = table("", ("readout", "mean [95%]", "lowest", "highest"), rows, meanings(*means))
        return [Block("lead", lead), shown, *provenance(self.run)]

    @property
    def _name(self) -> str:
        """Agents from a zoo are often saved under their environment's name."""
        own, env = (re.sub(r"-v\d+$", "", name) for name in (self.run.names[0], self.env_name))
        return "The policy" if own == env else self.run.names[0]

    @property
    def scope(self) -> str:
        first, last, count = self.seeds[0], self.seeds[-1], len(self.seeds)
        seeds = f"{count:,} episodes" if count > 1 else f"seed {first}"
        if count > 1 and self.seeds == list(range(first, first + count)):
            seeds += f" (seeds {first} to {last})"
        return f"on {self.env_name}, over {seeds}"

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        inputs = Suggestion("To see which inputs it relies on", "ablate", options=("--channels",))
        is_network = self.run.policies[0].fingerprint is not None
        why = [Suggestion("To see how it fails", "failures")] if self.failure_rate[RATE] else []
        return [*why, inputs] if is_network and len(self.seeds) > 1 else why

    def _draw(self) -> "Figure":
        shown = list(dict.fromkeys([self.judged_on, *self.readouts]))[:4]
        figure, all_axes = panels(len(shown), 3.2, 2.6, title=f"{self._name} {self.scope}")
        for axes, name in zip(all_axes, shown, strict=True):
            values = self.readouts[name][np.isfinite(self.readouts[name])]
            axes.plot(values, np.zeros_like(values), "|", color="black")
            span_at_least(axes, "x", float(np.abs(values).max(initial=0)))
            axes.hist(values, bins=17, range=axes.get_xlim(), color=BLUE)
            axes.locator_params("y", integer=True)
            axes.set(xlabel=name, ylabel="episodes")
        return figure

    def figures(self) -> Figures:
        return {"readouts": self._draw}


@dataclass(frozen=True, repr=False)
class Evaluations(Result):
    """`each` holds the policies' own results, in the order that they were given."""

    kind = "eval"
    run: Run
    each: tuple[Evaluation, ...]
    replays: Sequence[Replayable] = ()

    @property
    def means(self) -> pd.DataFrame:
        return by_policy({name: own.means for name, own in by_name(self.each).items()})

    @cached_property
    def differences(self) -> pd.DataFrame:
        """For each two policies, the later one's readouts less the earlier one's, seed by seed."""
        rows = [
            (later, earlier, name, *mean_with_interval(b.readouts[name] - values))
            for (earlier, a), (later, b) in combinations(by_name(self.each).items(), 2)
            for name, values in a.readouts.items()
            if name in b.readouts
        ]
        columns = ["policy", "against", "readout", "difference", "difference_low"]
        return pd.DataFrame(rows, columns=[*columns, "difference_high"])

    def tables(self) -> dict[str, pd.DataFrame]:
        episodes = by_policy({name: own.to_frame() for name, own in by_name(self.each).items()})
        tables = {"episodes.csv": episodes, "means.csv": self.means}
        return tables | {"differences.csv": self.differences}

    def findings(self) -> dict[str, object]:
        one = self.each[0]
        found = {"seeds": one.seeds, "means": self.means, "differences": self.differences}
        rates = [{"policy": name} | own.failure_rate for name, own in by_name(self.each).items()]
        return found | {"failure_rates": rates, "failure": one.findings()["failure"]}

    @property
    def _alpha(self) -> float:
        """The first is picked from all of them, so any two could have been compared."""
        return ALPHA / math.comb(len(self.each), 2)

    @property
    def _can_rank(self) -> bool:
        return len(self.each[0].seeds) >= fewest_seeds(self._alpha)

    @cached_property
    def _ranking(self) -> list[Any]:
        """From the best down, or else the highest, with how far each is `behind` the first."""
        one, names, rows = self.each[0], list(by_name(self.each)), []
        scores = [own.readouts[one.judged_on] for own in self.each]
        order = sorted(range(len(names)), key=lambda n: -(one.direction or 1) * scores[n].mean())
        for place in order:
            own, best = scores[place], scores[order[0]]
            # Two copies of one policy can differ by rounding, on every seed alike.
            apart = own - best
            if math.isclose(own.mean(), best.mean(), rel_tol=1e-6):
                apart = (apart - apart.mean()).round(10)
            # Resampling a few seeds would call any run of luck a lead.
            behind = mean_estimate(apart, self._alpha)
            if not self._can_rank:
                behind = behind._replace(low=-math.inf, high=math.inf)
            row = {"place": place, "policy": names[place], "trails": behind.low * behind.high > 0}
            mean = Estimate(*mean_with_interval(own))
            rows.append(row | mean.columns("mean") | behind.columns("behind"))
        return rows

    def _sentence(self) -> str:
        first, *others = self._ranking
        one, name, last = self.each[0], first["policy"], others[-1]
        if one.env_name == RECORDING:
            least = min(self._ranking, key=lambda row: row["mean"])
            mean = with_interval(least, "mean", 3)
            return f"{least['policy']} has the least mean {one.judged_on}, {mean}, {one.scope}."
        top, bottom = amounts(first["mean"], last["mean"])
        verb = "beats" if one.direction else "is higher than"
        readout = f"{one.judged_on} (less is better)" if one.direction == -1 else one.judged_on
        if len(others) == 1:
            claim = f"{name} and {last['policy']} do not measurably differ on {readout}, {top} and"
            if last["trails"]:
                claim = f"{name} {verb} {last['policy']} on {readout}, {top} against"
            return f"{claim} {bottom}, {one.scope}."
        claims = []
        for trails, words in ((True, verb), (False, "does not measurably differ from")):
            if names := [row["policy"] for row in others if row["trails"] == trails]:
                claims.append(f"{words} {listing(names)}")
        return (
            f"Of {len(self.each)} policies, {name} has the "
            f"{'lowest' if one.direction == -1 else 'highest'} mean {readout}, {top}, "
            f"{one.scope}. Allowing for their number, it {', and '.join(claims)}."
        )

    def _failing(self) -> str:
        """Those that fail most, and what that means. It begins with a space, or is empty."""
        if (criterion := self.each[0].criterion) is None:
            return ""
        failed = {name: np.asarray(own.failed) for name, own in by_name(self.each).items()}
        most, second, *rest = sorted(failed, key=lambda name: -failed[name].sum())
        said = f"{'None' if rest else 'Neither'} {criterion.verb}"
        if failed[most].any():
            said = f"{most} {criterion.verb} in {share_of(failed[most])} of episodes"
            # Whichever is clearly above the runner-up is so above all the rest.
            is_most = rest and self._can_rank and differs(1.0 * failed[most], 1.0 * failed[second])
            other = f"and {second} in {share_of(failed[second])}"
            said += ", the most of any" if is_most else f", {other}"
        return f" {said}. {criterion.meaning}"

    def describe(self) -> list[Block]:
        readout, direction, count = self.each[0].judged_on, self.each[0].direction, len(self.each)
        shown = self._ranking[:MOST_RANKED]
        rows = [
            [r["policy"], with_interval(r, "mean", 3), with_interval(r, "behind", 3) if n else ""]
            for n, r in enumerate(shown)
        ]
        less, terms = "less the best" if direction else "less the highest", meanings(readout)
        if count > 2:
            terms[less] = f"its 95% interval is widened for a choice among {count} policies"
        header = ["policy", f"mean {readout} [95%]", f"{less}, seed by seed"]
        if self.each[0].criterion:
            header.append("fails [95%]")
            for row, ranked in zip(rows, shown, strict=True):
                row.append(share_with_interval(self.each[ranked["place"]].failure_rate, RATE))
        title = f"The first {len(rows)} of {count}" if count > len(rows) else ""
        lead = Block("lead", self._sentence() + self._failing())
        blocks = [lead, table(title, header, rows, terms)]
        if not self._can_rank:
            few = f"Telling {count} policies apart takes at least {fewest_seeds(self._alpha)} seeds"
            blocks.append(Block("note", f"{few}: pass more with {option('seeds', 'N')}."))
        if direction is None:
            unknown = f"Which way {readout} is better is not known: say so with {option('better')}."
            blocks.append(Block("note", unknown))
        return [*blocks, *provenance(self.run), *as_detail(self._every_readout())]

    def _every_readout(self) -> list[Block]:
        names, shown = list(by_name(self.each)), self.differences
        if len(names) > MOST_FOR_ALL_PAIRS:
            shown = shown[shown["against"] == names[0]]
        means = [
            (readout, row["policy"], with_interval(row, "mean", 3))
            for readout, rows in self.means.groupby("readout", sort=False)
            for row in rows.to_dict("records")
        ]
        differences = [
            (readout, row["policy"], row["against"], with_interval(row, "difference", 3))
            for readout, rows in shown.groupby("readout", sort=False)
            for row in rows.to_dict("records")
        ]
        header = ("readout", "policy", "less", "difference [95%]")
        return [
            table("", ("readout", "policy", "mean [95%]"), means),
            table("Differences on the same seeds", header, differences),
            Block("note", "Each interval is for one comparison, and covers only these policies."),
        ]

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        first, *_, last = self._ranking
        purpose = f"To find where {last['policy']} differs from {first['policy']}"
        found = [Suggestion(purpose, "diff", (first["place"], last["place"]))]
        failing = [row for row in self._ranking if self.each[row["place"]].failure_rate[RATE]]
        for row in failing[-1:]:
            purpose = f"To see how {row['policy']} fails"
            found.append(Suggestion(purpose, "failures", (row["place"],)))
        return found

    def _draw(self) -> "Figure":
        first, means = self.each[0], self.means
        shown = list(dict.fromkeys([first.judged_on, *means["readout"]]))[:3]
        height = 0.75 + 0.28 * len(self.each)
        figure, all_axes = panels(len(shown), height=height, title=f"Means {first.scope}")
        for axes, name in zip(all_axes, shown, strict=True):
            rows = means[means["readout"] == name]
            bars(axes, rows["policy"], rows, "mean")
            axes.set(xlabel=name)
        return figure

    def figures(self) -> Figures:
        return {"readouts": self._draw}


def _replays(
    trial: Trial, players: Sequence[ShownAgent], criterion: Criterion | None
) -> list[Replays]:
    """They open on what sets the worst policy apart: a failure, or else the widest gap."""
    scores = (trial.direction() or 1) * scored_by_all(trial, players)[1]
    order = np.argsort(-scores.mean(axis=1), kind="stable").tolist()
    best, last, kept = order[0], order[-1], sorted({order[0], *order[1 - MOST_SHOWN :]})
    shown = [replace(players[n], numbered_as=place) for place, n in enumerate(kept)]
    found = typical_replays(trial, shown, criterion)
    picks = [each for own in found for each in own.picks]
    is_apart = best != last and differs(scores[best], scores[last])
    picks = picks[::-1] if is_apart else picks
    failing = max(reversed(order), key=lambda n: len(players[n].failed) if n in kept else -1)
    if seeds := players[failing].failed:
        # Of its failures, those that the best policy escapes show the difference.
        own = [seed for seed in seeds if seed not in players[best].failed] or seeds
        of = f"failures of {players[failing].agent.name}"
        of += f" that {players[best].agent.name} escapes" if len(own) < len(seeds) else ""
        explains = not is_apart or len(players[last].failed) > len(players[best].failed)
        pick = typical(trial.on(own), [players[failing]], "A failure", of)
        picks.insert(0 if explains else 1, pick)
    remark = f"Of {len(players)} policies, these are the best and the {len(kept) - 1} worst."
    remark = remark if len(kept) < len(players) else ""
    return [replace(each, picks=picks, remark=remark) for each in found]


@overload
def evaluate(
    policy: str | Path | Agent, *, failure: FailureSource = None, **options: Unpack[TrialOptions]
) -> Evaluation: ...
@overload
def evaluate(
    policy: PolicySource, *, failure: FailureSource = None, **options: Unpack[TrialOptions]
) -> Evaluation | Evaluations: ...
def evaluate(
    policy: PolicySource, *, failure: FailureSource = None, **options: Unpack[TrialOptions]
) -> Evaluation | Evaluations:
    """Run a policy, and give its readouts and failure rate. Several also get paired differences.

    Args:
        policy: Any agent, or a list of them: a bundled name, a file, a policy, an `Intervened` one,
            a live model, a function of one observation, or a class or an object that acts.
        failure: What counts as one: a test such as `return<100`, an entry of `info`, or a function
            of a `Trajectory`. By default, what is known of the task, or else the worst ending.
        **options: The environment and the seeds, as for `Trial.of`.

    Example:
        >>> evaluate("oracle", seeds=4).readouts["success"].tolist()
        [1.0, 1.0, 1.0, 1.0]
    """
    sources = listed(policy)
    check_count("The number of policies", len(sources), 1, MAX_POLICIES)
    trial, agents = prepare_agents(sources, options)
    if len(agents) > 1:
        trial.require_interval()
    trial, criterion = users_criterion(trial, failure)
    results, players = [], list[ShownAgent]()
    names = distinct([agent.info.name for agent in agents])
    played = [
        play([Arm(agent, name=name)], trial, f"Running {agent.info.name}")[0]
        for agent, name in zip(agents, names, strict=True)
    ]
    criterion = criterion or criterion_for(trial, played)
    for agent, name, endings in zip(agents, names, played, strict=True):
        readouts, failed = endings.readouts, criterion.failed(endings) if criterion else None
        role = "With its interventions." if unwrapped(agent)[1] else ""
        shown = agent if isinstance(agent, Intervened) else Intervened(agent, [], name)
        seeds = [] if failed is None else np.compress(failed, trial.seeds).tolist()
        scores = by_seed(trial.seeds, readouts[trial.judged_on])
        players.append(ShownAgent(replace(shown, name=name), role, scores, 0, True, seeds))
        own = Evaluation(describe_run([agent], trial), trial.env.name, trial.seeds, readouts)
        own = replace(own, criterion=criterion, failed=failed)
        results.append(replace(own, judged_on=trial.judged_on, direction=trial.direction()))
    replays = _replays(trial, players, criterion)
    if len(results) == 1:
        return replace(results[0], replays=replays)
    return Evaluations(joined_runs(results), tuple(results), replays)
