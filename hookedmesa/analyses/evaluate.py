"""`evaluate`: the readouts of one policy, and of several on the same seeds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, overload

import numpy as np
import pandas as pd

from hookedmesa.analyses.common import (
    by_name,
    by_policy,
    describe_run,
    is_named_after_its_task,
    joined_runs,
    listed,
    table_of,
)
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
from hookedmesa.reports.canvas import Figures, bars, panels
from hookedmesa.reports.document import (
    Block,
    Suggestion,
    amounts,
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
from hookedmesa.stats.ratios import ALPHA, Estimate, differs, mean_estimate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_POLICIES, MOST_SHOWN = 64, 4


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
    judged_on: str
    direction: int | None
    criterion: Criterion | None
    failed: Failed | None
    replays: Sequence[Replayable] = field(default=(), kw_only=True)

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
        [name] = self.run.names
        who = "The policy" if is_named_after_its_task(name, self.run) else name
        lead = f"{who} has a mean {self.judged_on} of {means[self.judged_on]} {self.scope}."
        if self.criterion:
            rate = share_with_interval(self.failure_rate, RATE)
            lead += f" It {self.criterion.verb} in {rate} of episodes. {self.criterion.meaning}"
        rows = [
            (name, means[name], *amounts(v.min(), v.max())) for name, v in self.readouts.items()
        ]
        shown = table("", ("readout", "mean [95%]", "lowest", "highest"), rows, meanings(*means))
        return [Block("lead", lead), shown, *provenance(self.run)]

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

    def figures(self) -> Figures:
        return {"readouts": partial(_draw, by_name([self]))}


def _draw(named: Mapping[str, Evaluation]) -> "Figure":
    first = next(iter(named.values()))
    title = f"The mean and each episode, {first.scope}"
    figure, [axes] = panels(height=1.2 + 0.35 * len(named), title=title)
    means = pd.concat(own.means for own in named.values())
    bars(axes, named, means[means["readout"] == first.judged_on], "mean")
    for place, own in enumerate(named.values()):
        scores = own.readouts[own.judged_on]
        axes.plot(scores, np.full(len(scores), place + 0.2), "|", color="black", alpha=0.5)
    axes.set(xlabel=first.judged_on)
    return figure


def _by_readout(frame: pd.DataFrame, column: str) -> Block:
    """A detail, from a table that ends with `column` and its interval."""
    labels, ordered = frame.columns[:-3], frame.sort_values("readout", kind="stable")
    rows = ([*map(row.get, labels), with_interval(row, column, 3)] for _, row in ordered.iterrows())
    return replace(table("", [*labels, f"{column} [95%]"], rows), detail=True)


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
            behind = Estimate(*mean_with_interval(apart))
            if len(names) > 2:
                # The first was picked from all of them, so any two could have been compared.
                behind = mean_estimate(apart, ALPHA / math.comb(len(names), 2))
            row = {"place": place, "policy": names[place], "trails": behind.low * behind.high > 0}
            row |= self.each[place].failure_rate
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

    def _failure_rates(self, criterion: Criterion) -> str:
        failed = {name: np.asarray(own.failed) for name, own in by_name(self.each).items()}
        most, *rest = sorted(failed, key=lambda name: -failed[name].sum())
        first = f"{most} {criterion.verb} in {share_of(failed[most])} of episodes"
        return listing([first, *(f"{name} in {share_of(failed[name])}" for name in rest[:2])])

    def describe(self) -> list[Block]:
        one, count = self.each[0], len(self.each)
        readout, less = one.judged_on, "less the best" if one.direction else "less the highest"
        rows = [
            {
                "policy": row["policy"],
                f"mean {readout} [95%]": with_interval(row, "mean", 3),
                f"{less}, seed by seed": with_interval(row, "behind", 3) if rank else "",
                "fails [95%]": share_with_interval(row, RATE) if one.criterion else "",
            }
            for rank, row in enumerate(self._ranking)
        ]
        lead, terms = self._sentence(), meanings(readout)
        if one.criterion:
            lead += f" {self._failure_rates(one.criterion)}. {one.criterion.meaning}"
        if count > 2:
            terms[less] = f"its 95% interval is widened for a choice among {count} policies"
        blocks = [Block("lead", lead), table_of("", rows, terms)]
        if one.direction is None:
            unknown = f"Which way {readout} is better is not known: say so with {option('better')}."
            blocks.append(Block("note", unknown))
        from_first = self.differences[self.differences["against"] == self.means["policy"][0]]
        rest = [_by_readout(self.means, "mean"), _by_readout(from_first, "difference")]
        return [*blocks, *provenance(self.run), *rest]

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        first, *_, last = self._ranking
        purpose = f"To find where {last['policy']} differs from {first['policy']}"
        found = [Suggestion(purpose, "diff", (first["place"], last["place"]))]
        for row in [row for row in self._ranking if row[RATE]][-1:]:
            purpose = f"To see how {row['policy']} fails"
            found.append(Suggestion(purpose, "failures", (row["place"],)))
        return found

    def figures(self) -> Figures:
        return {"readouts": partial(_draw, by_name(self.each))}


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
        picks.insert(
            0 if explains else 1, typical(trial.on(own), [players[failing]], "A failure", of)
        )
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
    readout, direction = trial.judged_on, trial.direction()
    results, players = [], []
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
        scores = by_seed(trial.seeds, readouts[readout])
        players.append(ShownAgent(replace(shown, name=name), role, scores, 0, True, seeds))
        run, env = describe_run([agent], trial), trial.env.name
        results.append(
            Evaluation(run, env, trial.seeds, readouts, readout, direction, criterion, failed)
        )
    replays = _replays(trial, players, criterion)
    if len(results) == 1:
        return replace(results[0], replays=replays)
    return Evaluations(joined_runs(results), tuple(results), replays)
