"""Racing edits: every knob on a few seeds, and then rounds around whatever does best."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, pairwise

import numpy as np
import torch
from jaxtyping import Int

from hookedmesa.analyses.failures.history import History
from hookedmesa.analyses.repair.edits import Edit
from hookedmesa.analyses.repair.effects import Preview
from hookedmesa.analyses.repair.goal import Goal
from hookedmesa.analyses.repair.journal import Journal
from hookedmesa.analyses.repair.proposals import Proposals
from hookedmesa.analyses.repair.surrogate import Evidence, Surrogate
from hookedmesa.analyses.search import Race, Scores, in_turn
from hookedmesa.episodes.arms import Arm
from hookedmesa.episodes.endings import play
from hookedmesa.episodes.trial import Trial
from hookedmesa.interventions.intervention import Agent

# The seeds that an edit may have been run on. Those between two of these make one block.
DEPTHS, STAGGER = (0, 2, 4, 8, 16, 32, 64), 4
# The rungs of the ladder: the most numbers in an edit, and its part of a round's new edits.
RUNGS = ((1, 0.3), (2, 0.25), (99, 0.45))
# Of the search's steps: the first look at every knob, each round, and the rungs' finals.
FIRST_PORTION, ROUNDS, FINAL_PORTION = 0.3, 6, 0.1
# Of a round: the part for new edits, and at most how many. The rest deepens the leaders.
NEW_PORTION, MOST_NEW, MOST_FIRST, LEADERS, HOPE = 0.6, 40, 320, 3, 1.0
JOINED = 3
# It stops when this many rounds in a row add under this part to the best gain.
IDLE_ROUNDS, IDLE_BELOW = 3, 0.01
# As parts of a rung's best gain: that of a finalist, and a lead that counts for nothing.
FINALISTS, CLOSE, LEVEL_WITHIN = 4, 0.8, 0.03


@dataclass
class Simulator:
    """Runs agents for a goal, and counts the steps."""

    trial: Trial
    goal: Goal
    advance: Callable[[float], None]
    steps: int = 0

    def count(self, steps: int) -> None:
        self.steps += steps
        self.advance(steps)

    def spend(self, scores: Scores) -> None:
        self.count(int(self.goal.row(scores, "steps").sum()))

    def run(self, jobs: Sequence[tuple[Agent, Sequence[int]]]) -> list[Scores]:
        if not jobs:
            return []
        arms = [Arm(agent, seeds=seeds) for agent, seeds in jobs]
        # An edit that breaks the simulator is set aside, and is no news.
        played = play(arms, replace(self.trial, notes=[]), "Trying edits", tolerant=True)
        found = list(map(self.goal.scores, played))
        for scores in found:
            self.spend(scores)
        return found


def _spread_out(merits: Sequence[float]) -> list[int]:
    """An order of seeds in which any first few span the policy's episodes, and lean to the bad."""
    ranked, golden = np.argsort(merits, kind="stable"), (5**0.5 - 1) / 2
    places = ((0.3 + golden * np.arange(16 * len(ranked))) % 1) ** 1.5 * len(ranked)
    return list(dict.fromkeys([*ranked[places.astype(int)].tolist(), *ranked.tolist()]))


class Search:
    """It runs about `steps` at the most, on the seeds of the `history`."""

    def __init__(
        self, history: History, simulator: Simulator, journal: Journal, steps: int
    ) -> None:
        self._simulator, self._goal, self._journal = simulator, simulator.goal, journal
        own = self._goal.unedited
        merits = [self._goal.merit(own[:, [seed]]) for seed in range(own.shape[1])]
        order = _spread_out(merits)[: DEPTHS[-1]]
        self.preview, self._surrogate = Preview(history, np.array(merits)), Surrogate()
        self.proposals, self._end = Proposals(history, self.preview), simulator.steps + steps
        # The race counts places, since each edit goes round the seeds from a start of its own. Were
        # all first run on the same few, the search would learn only what suits those.
        self._seeds, self._starts = history.endings.seeds[order], {Edit(): 0}
        self.race = Race(self._run, self._merits, range(len(order)), steps)
        self.race.scores[Edit()], self.race.cost = own[:, order], int(history.lengths.mean()) + 1
        self.carried_on = False

    def _places(self, edit: Edit, turns: Sequence[int]) -> Int[np.ndarray, " seed"]:
        start = self._starts.setdefault(edit, STAGGER * len(self._starts))
        return np.asarray((start + np.array(turns)) % len(self._seeds))

    def _run(self, turns: Mapping[Edit, Sequence[int]]) -> dict[Edit, Scores]:
        jobs = {edit: self._seeds[self._places(edit, own)].tolist() for edit, own in turns.items()}
        names = {edit: repr((edit, seeds)) for edit, seeds in jobs.items()}
        found = {
            e: self._journal.earlier[n] for e, n in names.items() if n in self._journal.earlier
        }
        for scores in found.values():
            self._simulator.spend(scores)
            self.carried_on = True
        agents = {edit: self.preview.editor.edited(edit) for edit in jobs if edit not in found}
        # Neighbours that edit the same sites in the same way share their calls.
        order = sorted(
            agents, key=lambda e: (str(e.gate), [own.site for own in agents[e].interventions])
        )
        played = self._simulator.run([(agents[edit], jobs[edit]) for edit in order])
        self._journal.add({names[edit]: own for edit, own in zip(order, played, strict=True)})
        found |= zip(order, played, strict=True)
        return {edit: found[edit] for edit in jobs}

    def _merits(self, scores: Mapping[Edit, Scores]) -> dict[Edit, float]:
        edits, seeds, merits = [], [], []
        for edit, own in scores.items():
            depth = own.shape[1]
            for start, stop in pairwise(DEPTHS if edit.terms else range(0, depth + 2, 2)):
                if turns := range(start, min(stop, depth)):
                    edits.append(edit)
                    seeds.append(np.isin(range(len(self._seeds)), self._places(edit, turns)))
                    merits.append(self._goal.merit(own[:, start:stop]))
        means = torch.tensor(merits, dtype=torch.float64)
        # How badly a bad edit does says little of the good ones.
        soft = max(1.0, float(means.max()) / 3)
        means = means.where(means > 0, -soft * (-means / soft).clamp(min=0).log1p())
        marked = torch.from_numpy(np.array(seeds))
        self._surrogate.fit(Evidence(self.preview.effects(edits), marked, means))
        return dict(zip(scores, self._gains(list(scores)), strict=True))

    def _gains(self, edits: Sequence[Edit]) -> list[float]:
        *own, unedited = self._surrogate.gains(self.preview.effects([*edits, Edit()]))
        return [float(each - unedited) for each in own]

    def _leaders(self, numbers: int, count: int = LEADERS) -> list[Edit]:
        """The best edits, each on knobs of its own."""
        tried = (edit for edit in self.race.scores if 0 < edit.numbers <= numbers)
        best: dict[object, Edit] = {}
        for edit in sorted(tried, key=self.race.merit, reverse=True):
            best.setdefault((edit.gate, *dict(edit.terms)), edit)
        return list(best.values())[:count]

    def _gained(self, edit: Edit) -> bool:
        """On its own seeds, and not only by the surrogate's guess."""
        own, unedited = self.race.scores[edit], self.race.scores[Edit()]
        alone = self._goal.merit(unedited[:, self._places(edit, range(own.shape[1]))])
        return self.race.merit(edit) > 0 and self._goal.merit(own) > min(alone, 0) + 1e-9

    def _is_ahead(self, edit: Edit, other: Edit) -> bool:
        """By more than a small part of its gain, or of the score that it reaches, if less."""
        goal, gain = self._goal, self.race.merit(edit)
        reached = abs(goal.row(self.race.scores[edit], goal.aim.name).mean()) / goal.spread(
            goal.aim
        )
        return bool(
            gain - self.race.merit(other) > LEVEL_WITHIN * max(min(gain, reached), gain / 5)
        )

    def about_as_good(self, numbers: int) -> list[Edit]:
        """The leaders that are level with the best, from the smallest, in deviations."""
        leaders = self._leaders(numbers, FINALISTS)
        level = [edit for edit in leaders if not self._is_ahead(leaders[0], edit)]
        unit = self.preview.editor.unit
        return sorted(level, key=lambda edit: sum(abs(own / unit(k)) for k, own in edit.terms))

    def _depth(self, edit: Edit) -> int:
        return int(self.race.scores[edit].shape[1])

    def _heats(self, *heats: tuple[Sequence[Edit], int, float]) -> None:
        """Each has its edits, their seeds, and its portion of the search's steps."""
        self.race.left = self._end - self._simulator.steps
        self.race.finish(*(self.race.heat(*own) for own in heats))
        # An edit that mends a fall makes episodes longer.
        best = [self.race.scores[edit] for edit in (*self._leaders(RUNGS[-1][0]), Edit())]
        self.race.cost = int(np.mean([self._goal.row(own, "steps").mean() for own in best])) + 1

    def _hopeful(self, pool: Sequence[Edit], count: int, seeds: int) -> list[Edit]:
        if not pool or count < 1:
            return []
        chosen = self._surrogate.most_hopeful(self.preview.effects(pool), count, HOPE, seeds)
        return [pool[place] for place in chosen]

    def _rivals(self, numbers: int, seeds: int) -> list[Edit]:
        """Of the edits that have been run, those that may yet turn out best."""
        tried = [edit for edit in self.race.scores if 0 < edit.numbers <= numbers]
        return self._hopeful(tried, 2 * LEADERS, seeds)

    def _deeper(
        self, edits: Sequence[Edit], portion: float, least: int
    ) -> list[tuple[list[Edit], int, float]]:
        """Heats that bring each to its next depth, for as many in order as the portion allows."""
        left, heats = portion * self.race.episodes, []
        for edit in dict.fromkeys(edits):
            depth = next((n for n in DEPTHS if n > self._depth(edit) and n >= least), 0)
            if depth and (cost := self.race.cost * (depth - self._depth(edit))) <= left:
                left -= cost
                heats.append(([edit], depth, 1.0))
        return heats

    def _round(self, portion: float, fewest_seeds: int) -> None:
        episodes = NEW_PORTION * portion * self.race.episodes / self.race.cost
        depth = max([fewest_seeds, *(n for n in DEPTHS[:4] if n * MOST_NEW <= episodes)])
        singles = [edit for edit in self.proposals.singles if edit.gate is None]
        partners = [singles[n] for n in np.argsort(self._gains(singles))[::-1]] if singles else []
        leaders = list(
            dict.fromkeys(e for n, _ in RUNGS for e in self._leaders(n, FINALISTS if n == 1 else 2))
        )
        pool = [*self.proposals.singles, *self.proposals.around(leaders, partners)]
        pool = [
            e
            for e in dict.fromkeys(pool)
            if e not in self.race.scores and e not in self.race.failed
        ]
        # The surrogate does not expect gains from unlike edits to add up, and they often do.
        pairs = sorted(combinations(leaders, 2), key=lambda both: -sum(map(self.race.merit, both)))
        joined = (a.with_terms(*b.terms) for a, b in pairs if min(map(self.race.merit, (a, b))) > 0)
        new = list(dict.fromkeys(edit for edit in joined if edit in pool))[:JOINED]
        rivals = [self._rivals(numbers, depth) for numbers, _ in RUNGS]
        for numbers, part in RUNGS:
            own = [edit for edit in pool if edit.numbers <= numbers and edit not in new]
            new += self._hopeful(own, round(part * min(episodes / depth, MOST_NEW)), depth)
        deeper = self._deeper(in_turn(*rivals), (1 - NEW_PORTION) * portion, depth)
        self._heats((new, depth, 1.0), *deeper)

    def ladder(self) -> list[Edit]:
        """The best edit of each rung, from the simplest up, if it seems to add to those below."""
        first = self.proposals.first()[:MOST_FIRST]
        episodes = FIRST_PORTION * self.race.episodes / self.race.cost
        depth = DEPTHS[2] if episodes > DEPTHS[2] * len(first) else DEPTHS[1]
        self._heats((first, depth, FIRST_PORTION))
        bests: list[float] = []
        for number in range(ROUNDS if len(self.race.scores) > 1 else 0):
            left = (self._end - self._simulator.steps) / self.race.episodes - FINAL_PORTION
            self._round(left / (ROUNDS - number), DEPTHS[2])
            bests.append(self.race.merit(self._leaders(RUNGS[-1][0])[0]))
            if not any(map(self._gained, self.race.scores)) and number > 0:
                return []
            if number >= IDLE_ROUNDS and np.ptp(bests[-1 - IDLE_ROUNDS :]) < IDLE_BELOW * bests[-1]:
                break
        for least in DEPTHS[3:]:
            rungs = [in_turn(self._leaders(n, FINALISTS), self._rivals(n, least)) for n, _ in RUNGS]
            close = (
                [e for e in own if self.race.merit(e) >= CLOSE * self.race.merit(own[0])]
                for own in rungs
            )
            left = (self._end - self._simulator.steps) / self.race.episodes
            self._heats(
                *self._deeper([e for e in in_turn(*close) if self._depth(e) < least], left, least)
            )
        found: list[Edit] = []
        for best in (edit for numbers, _ in RUNGS for edit in self.about_as_good(numbers)[:1]):
            if self._gained(best) and all(self._is_ahead(best, each) for each in found):
                found.append(best)
        return found
