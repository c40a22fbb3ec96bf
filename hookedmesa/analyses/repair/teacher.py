"""Distilling what `diff` found against a better policy into the worse one's own network."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from hookedmesa.analyses.diff.comparison import FEWEST_FOR_SEARCH, RUNS_OF_A_SEED, DiffPlan
from hookedmesa.analyses.diff.run import diff_pair
from hookedmesa.analyses.failures.history import PILOT_SEEDS
from hookedmesa.analyses.pairs import Pair
from hookedmesa.analyses.repair.confirm import Rung
from hookedmesa.analyses.repair.goal import Simulator
from hookedmesa.episodes.runner import Move
from hookedmesa.episodes.states import SAMPLE_BYTES
from hookedmesa.episodes.sweep import sweep
from hookedmesa.episodes.watchers import StepSample
from hookedmesa.interventions.intervention import Agent, Intervened, unwrapped
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.names import distinct
from hookedmesa.policy.step import Step
from hookedmesa.policy.trees import Tree, concatenated
from hookedmesa.policy.variants import imitate

# The part of the steps that `diff` may take, within so many episodes, and the seeds that it scores.
DIFF_PORTION, MOST_EPISODES, DIFF_SEEDS = 0.8, 2400, 32
# After the first round, the hybrid is asked what it would do where the student has got to.
ROUNDS, EPISODES, MOST_STATES, CONTROLS = 4, 16, 12_000, 4


class _Lessons(StepSample):
    """Its followers are the hybrid and the student."""

    def read(self, step: Step, move: Move) -> Tree:
        return move.followers[0].action, move.followers[1].memory


def _distilled(
    student: HookedMesaPolicy, hybrid: Intervened, simulator: Simulator, seeds: Sequence[int]
) -> HookedMesaPolicy:
    lessons, driver = [], hybrid
    for number in range(ROUNDS):
        sample = _Lessons(SAMPLE_BYTES, MOST_STATES)
        trial = simulator.trial.on(seeds[number::ROUNDS])
        sample.followers = hybrid, student
        [played] = sweep(driver, [[]], trial, watchers=[sample], label="Distilling")
        simulator.count(int(played["steps"].sum()))
        lessons.append(sample.joined()[2])
        obs, mask, (actions, memory) = concatenated(lessons)
        student = imitate(student, obs, actions, memory, mask)
        driver = Intervened(student, [], student.info.name)
    return student


@torch.no_grad()
def _shaken(policy: HookedMesaPolicy, taught: HookedMesaPolicy, seed: int) -> HookedMesaPolicy:
    """With each weight tensor moved as far as teaching moved it, in a random direction."""
    shaken, random = copy.deepcopy(policy), torch.Generator().manual_seed(seed)
    for own, new in zip(shaken.net.parameters(), taught.net.parameters(), strict=True):
        noise = torch.randn(own.shape, generator=random).to(own)
        own.add_(noise * (new - own).norm() / noise.norm())
    return shaken


def taught(
    student: HookedMesaPolicy, teacher: Agent, simulator: Simulator, seeds: list[int], steps: int
) -> Rung | str:
    """Or why there is nothing to distil. It runs about `steps`, on `seeds` and those after them."""
    goal, names = simulator.goal, distinct([teacher.info.name, student.info.name])
    own = np.hstack(simulator.run([(teacher, seeds[:PILOT_SEEDS])]))
    length = max(np.nanmean(goal.row(each, "steps")) for each in (goal.unedited, own))
    fewest = RUNS_OF_A_SEED * DIFF_SEEDS + FEWEST_FOR_SEARCH
    if DIFF_PORTION * steps < fewest * length:
        return "the budget is too small for diff"
    plan = DiffPlan(int(min(DIFF_PORTION * steps / length, MOST_EPISODES)))
    judged = goal.aim if goal.aim.name in simulator.trial.env.judged else goal.main
    better = "higher" if judged.sign > 0 else "lower"
    trial = replace(simulator.trial.on(seeds[-DIFF_SEEDS:]), readout=judged.name, better=better)
    found = diff_pair(Pair.of(teacher, student, (names[0], names[1])), trial, plan)
    simulator.count(found.spent.steps)
    if found.call == "no-gap" or found.better != 0:
        return f"{names[0]} is not measurably better than {names[1]}"
    places = [n for n, each in enumerate(found.found) if each.confirmed and n in found.hybrids]
    if not places:
        return f"diff confirmed no place in which {names[0]} should take over"
    place = max(places, key=lambda n: found.found[n].scores["rescue"].value - 0.02 * n)
    finding, hybrid = found.found[place], found.hybrid(place)
    network, words = unwrapped(hybrid)[0], f"taking {finding.condition} from {names[0]}"
    if finding.kind != "weights":
        network = _distilled(student, hybrid, simulator, seeds[: ROUNDS * EPISODES])
        place_words = {"region": "where", "time": "in", "action": "on"}[finding.kind]
        words = f"training it to act as {names[0]} does {place_words} {finding.condition}"
    assert isinstance(network, HookedMesaPolicy)
    edit = {"kind": "teacher", "finding": finding.to_json(), "sentence": words}
    controls = [_shaken(student, network, seed) for seed in range(CONTROLS)]
    length = max(length, found.spent.steps / found.spent.episodes)
    return Rung(network, controls, words, [edit], 1, 1.0, length)
