"""Racing edits: every knob on a few seeds, and then rounds around whatever does best."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations, pairwise

import numpy as np
import torch
from jaxtyping import Int

from hookedmesa.analyses.failures.history import History
from hookedmesa.analyses.repair.clues import Clues
from hookedmesa.analyses.repair.edits import Edit
from hookedmesa.analyses.repair.effects import Preview
from hookedmesa.analyses.repair.goal import Simulator
from hookedmesa.analyses.repair.journal import Journal
from hookedmesa.analyses.repair.proposals import Proposals, other_sizes
from hookedmesa.analyses.repair.surrogate import Surrogate
from hookedmesa.analyses.search import Race, Scores, in_turn
from hookedmesa.envs.record import Episodes
from hookedmesa.episodes.rollout import record

# The seeds that an edit may have been run on. Those between two of these make one block.
DEPTHS, STAGGER = (0, 2, 4, 8, 16, 32, 64), 4
# The rungs of the ladder: the most numbers in an edit, and its part of a round's new edits.
RUNGS = ((1, 0.3), (2, 0.25), (99, 0.45))
# Of the search's steps: the first look at every knob, each tuning of sizes, and the finals.
FIRST_PORTION, TUNING_PORTION, FINAL_PORTION, ROUNDS = 0.28, 0.06, 0.16, 6
# Of a round: the part for new edits, and at most how many. The rest deepens the leaders.
NEW_PORTION, MOST_NEW, MOST_FIRST, LEADERS, HOPE = 0.6, 40, 320, 3, 1.0
# However long episodes grow, the search stays within this part of the whole budget.
JOINED, MOST_PART = 3, 0.8
# A gain of so many deviations is quickly confirmed, which leaves this much more for the finals.
PLAIN_GAIN, SPARE_PORTION = 1.5, 0.14
# It stops when this many rounds in a row add under this part to the best gain.
IDLE_ROUNDS, IDLE_BELOW = 3, 0.01
# As parts of a rung's best gain: that of a finalist, and a lead that counts for nothing.
FINALISTS, CLOSE, LEVEL_WITHIN = 4, 0.8, 0.03
# In such leads: how far behind an edit may be and still be chosen for its fit.
# In units of misfit: what each of those costs, what the logarithm of its size does, and a clear
# difference. Sizes that are under so many deviations are all alike.
MOST_BEHIND, BEHIND_COSTS, SIZE_COSTS, CLEAR, SLIGHT = 5.0, 0.85, 0.4, 1.0, 0.05
# How many single edits are run for their fit, and for acting at least so like the best edit.
FITTING, STAND_INS, LIKE_WITHIN, FEWEST_STEPS = 3, 7, 0.8, 10


def _spread_out(merits: Sequence[float]) -> list[int]:
    """An order of seeds in which any first few span the policy's episodes, and lean to the bad."""
    ranked, golden = np.argsort(merits, kind="stable"), (5**0.5 - 1) / 2
    places = ((0.3 + golden * np.arange(16 * len(ranked))) % 1) ** 1.5 * len(ranked)
    return list(dict.fromkeys([*ranked[places.astype(int)].tolist(), *ranked.tolist()]))


class Search:
    """It runs about `steps` at the most, on the seeds of the `history`."""

    def __init__(self, history: History, simulator: Simulator, journal: Journal, steps: int):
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
        self._clues: Clues | None = None
        self._recorded: list[Episodes] = []
        simulator.count(self.preview.steps)

    def _places(self, edit: Edit, turns: Sequence[int]) -> Int[np.ndarray, " seed"]:
        start = self._starts.setdefault(edit, STAGGER * len(self._starts))
        return np.asarray((start + np.array(turns)) % len(self._seeds))

    def _run(self, turns: Mapping[Edit, Sequence[int]]) -> dict[Edit, Scores]:
        jobs = {edit: self._seeds[self._places(edit, own)].tolist() for edit, own in turns.items()}
        names = {edit: repr((edit, seeds)) for edit, seeds in jobs.items()}
        earlier = self._journal.earlier
        found = {edit: earlier[name] for edit, name in names.items() if name in earlier}
        for scores in found.values():
            self._simulator.spend(scores)
            self.carried_on = True
        agents = {edit: self.preview.editor.edited(edit) for edit in jobs if edit not in found}
        sites = {edit: [own.site for own in agents[edit].interventions] for edit in agents}
        # Neighbours that edit the same sites in the same way share their calls.
        order = sorted(agents, key=lambda e: (str(e.gate), sites[e]))
        fresh = self._simulator.run([(agents[edit], jobs[edit]) for edit in order], MOST_PART)
        self._journal.add(dict(zip(map(names.__getitem__, order), fresh, strict=False)))
        found |= zip(order, fresh, strict=False)
        return {edit: found[edit] for edit in jobs if edit in found}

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
        self._surrogate.fit(self.preview.effects(edits), marked, means)
        return dict(zip(scores, self._gains(list(scores)), strict=True))

    def _gains(self, edits: Sequence[Edit]) -> list[float]:
        *own, unedited = self._surrogate.gains(self.preview.effects([*edits, Edit()]))
        return [float(each - unedited) for each in own]

    def _leaders(self, numbers: int, count: int = LEADERS) -> list[Edit]:
        """The best edits, of which no two differ only in their sizes."""
        tried = (edit for edit in self.race.scores if 0 < edit.numbers <= numbers)
        best: dict[object, Edit] = {}
        for edit in sorted(tried, key=self.race.merit, reverse=True):
            best.setdefault(edit.ways, edit)
        return list(best.values())[:count]

    def _gained(self, edit: Edit) -> bool:
        """On its own seeds, and not only by the surrogate's guess."""
        own, unedited = self.race.scores[edit], self.race.scores[Edit()]
        alone = self._goal.merit(unedited[:, self._places(edit, range(own.shape[1]))])
        return self.race.merit(edit) > 0 and self._goal.merit(own) > min(alone, 0) + 1e-9

    def _lead(self, edit: Edit, other: Edit) -> float:
        """In units of a small part of its gain, or of the score that it reaches, if less."""
        goal, gain = self._goal, self.race.merit(edit)
        score = goal.row(self.race.scores[edit], goal.aim.name).mean()
        reached = abs(score) / goal.spread(goal.aim)
        least = LEVEL_WITHIN * max(min(gain, reached), gain / 5, 1e-9)
        return float((gain - self.race.merit(other)) / least)

    def _misfit(self, single: Edit) -> float:
        """A small flaw is likelier than a large one."""
        [(knob, amount)] = single.terms
        size = SIZE_COSTS * math.log1p(abs(amount / self.preview.editor.unit(knob)) / SLIGHT)
        return size + (self._clues.misfit(single) if self._clues else 0.0)

    def _doubts(self, numbers: int, leeway: float = 1.0) -> dict[Edit, float]:
        """The leaders that are close to the best, from the likeliest to be the flaw's undoing."""
        leaders = {e.ways: e for e in self._leaders(numbers, len(self.race.scores))}
        found = dict[Edit, float]()
        for edit in (edit for edit in self.race.scores if edit.ways in leaders):
            if (behind := self._lead(next(iter(leaders.values())), edit) / leeway) <= MOST_BEHIND:
                doubt = self._misfit(edit) if numbers == 1 else 0.0
                # Any good size speaks for its knobs, and the score alone picks the size.
                own = leaders[edit.ways]
                found[own] = min(found.get(own, np.inf), doubt + BEHIND_COSTS * behind)
        return dict(sorted(found.items(), key=lambda both: both[1]))

    def _likeliest(self, seeds: int) -> list[Edit]:
        """Single edits. One with few `seeds` is guessed to be middling, and may yet catch up."""
        return list(self._doubts(1, max(1, DEPTHS[-2] / max(seeds, DEPTHS[3]))))

    def about_as_good(self, edit: Edit) -> dict[Edit, bool]:
        """The other single edits that score as well, and whether each also fits as well."""
        doubts = self._doubts(1)
        others = [e for e in doubts if edit in doubts and e != edit and self._lead(edit, e) <= 1]
        return {other: doubts[other] < doubts[edit] + CLEAR for other in others[: FINALISTS - 1]}

    def _suggested(self) -> list[Edit]:
        """Single edits that fit the network well, or that act as the best edit does."""
        editor, simulator = self.preview.editor, self._simulator
        ungated = (edit for edit in self.race.scores if edit.gate is None)
        leader = max(ungated, key=self.race.merit)
        count = min(self._depth(leader), max(2, self.race.episodes // self.race.cost // 150), 16)
        count = min(count, simulator.room(MOST_PART))
        if not (count and editor.network and editor.inputs) or editor.has_images:
            return []
        seeds = self._seeds[self._places(leader, range(count))].tolist()
        episodes = record(editor.edited(leader), simulator.trial.on(seeds))
        simulator.count(steps := int(episodes.alive.sum()))
        if steps < count + FEWEST_STEPS:
            return []
        self._recorded.append(episodes)
        self._clues = clues = Clues(self.preview, editor.network, self._recorded, leader)
        best = self.proposals.tuned(clues.misfit, FITTING)
        fitting = (edit for edit in best if clues.misfit(edit) < -CLEAR)
        alike = self.proposals.tuned(clues.unlikeness, STAND_INS if leader.terms else 0)
        return in_turn(fitting, (e for e in alike if clues.unlikeness(e) < LIKE_WITHIN))

    def _tune_singles(self) -> None:
        """So that none is beaten only for its size."""
        leaders = filter(self._gained, self._leaders(1, STAND_INS))
        resized = in_turn(*(other_sizes(edit, self.race.scores) for edit in leaders))
        self._heats((in_turn(self._suggested(), resized), DEPTHS[2], TUNING_PORTION))

    def _depth(self, edit: Edit) -> int:
        return int(self.race.scores[edit].shape[1])

    @property
    def _left(self) -> float:
        """As a portion of the search's steps."""
        return (self._end - self._simulator.steps) / self.race.episodes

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

    def _round(self, portion: float) -> None:
        episodes = NEW_PORTION * portion * self.race.episodes / self.race.cost
        depth = max([DEPTHS[2], *(n for n in DEPTHS[:4] if n * MOST_NEW <= episodes)])
        singles = [edit for edit in self.proposals.singles if edit.gate is None]
        partners = [singles[n] for n in np.argsort(self._gains(singles))[::-1]] if singles else []
        best = (self._leaders(n, FINALISTS if n == 1 else 2) for n, _ in RUNGS)
        leaders = list(dict.fromkeys(edit for own in best for edit in own))
        near = dict.fromkeys([*self.proposals.singles, *self.proposals.around(leaders, partners)])
        pool = [e for e in near if e not in self.race.scores and e not in self.race.failed]
        # The surrogate does not expect gains from unlike edits to add up, and they often do.
        pairs = sorted(combinations(leaders, 2), key=lambda both: -sum(map(self.race.merit, both)))
        joined = (a.with_terms(*b.terms) for a, b in pairs if min(map(self.race.merit, (a, b))) > 0)
        new = list(dict.fromkeys(edit for edit in joined if edit in pool))[:JOINED]
        rivals = [self._likeliest(depth)[:2], *(self._rivals(n, depth) for n, _ in RUNGS)]
        for numbers, part in RUNGS:
            own = [edit for edit in pool if edit.numbers <= numbers and edit not in new]
            new += self._hopeful(own, round(part * min(episodes / depth, MOST_NEW)), depth)
        deeper = self._deeper(in_turn(*rivals), (1 - NEW_PORTION) * portion, depth)
        self._heats((new, depth, 1.0), *deeper)

    def ladder(self) -> list[Edit]:
        """The best edit of each rung, from the simplest up, if it seems to add to those below."""
        first = [*self._suggested(), *self.proposals.first()][:MOST_FIRST]
        episodes = FIRST_PORTION * self.race.episodes / self.race.cost
        depth = DEPTHS[2] if episodes > DEPTHS[2] * len(first) else DEPTHS[1]
        self._heats((first, depth, FIRST_PORTION))
        bests: list[float] = []
        for number in range(ROUNDS if len(self.race.scores) > 1 else 0):
            if number == ROUNDS // 3:
                self._tune_singles()
            self._round((self._left - FINAL_PORTION) / (ROUNDS - number))
            bests.append(self.race.merit(self._leaders(RUNGS[-1][0])[0]))
            if not any(map(self._gained, self.race.scores)) and number > 0:
                return []
            if number >= IDLE_ROUNDS and np.ptp(bests[-1 - IDLE_ROUNDS :]) < IDLE_BELOW * bests[-1]:
                break
        if max(bests, default=0) > PLAIN_GAIN:
            self._end += int(SPARE_PORTION * self.race.episodes)
        self._tune_singles()
        for least in DEPTHS[3:]:
            finalists = [self._likeliest(least)[:FINALISTS]]
            for numbers, _ in RUNGS:
                own = in_turn(self._leaders(numbers, FINALISTS), self._rivals(numbers, least))
                # A rung that adds nothing to the one below it needs no final.
                simpler = self._leaders(min(numbers - 1, 2), 1)
                if own and all(self._lead(own[0], edit) > 0.5 for edit in simpler):
                    close = CLOSE * self.race.merit(own[0])
                    finalists.append([edit for edit in own if self.race.merit(edit) >= close])
            shallow = [edit for edit in in_turn(*finalists) if self._depth(edit) < least]
            self._heats(*self._deeper(shallow, self._left, least))
        found: list[Edit] = []
        for best in (edit for numbers, _ in RUNGS for edit in list(self._doubts(numbers))[:1]):
            if self._gained(best) and all(self._lead(best, each) > 1 for each in found):
                found.append(best)
        return found
