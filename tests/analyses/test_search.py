"""Candidates are numbers, and add that much to a noisy score."""

import numpy as np
import pytest

from hookedmesa.analyses.search import Confirmation, Nominee, Outcome, Race

SEARCHED, FRESH = range(64), range(1000, 3000)


class World:
    """`anything` is what every change adds, the control's too."""

    def __init__(self, draw=0, anything=0.0, broken=(), broken_control=()):
        self.rng, self.anything, self.episodes = np.random.default_rng(draw), anything, 0
        self.broken, self.broken_control, self.known = broken, broken_control, set()

    def play(self, gain, seeds, fails):
        self.episodes += len(seeds)
        scores = gain + self.anything + self.rng.normal(size=len(seeds))
        return np.where([(gain, seed) in fails for seed in seeds], np.nan, scores)

    def run(self, jobs):
        return {gain: self.play(gain, seeds, self.broken) for gain, seeds in jobs.items()}

    def outcomes(self, jobs):
        self.known |= {seed for seeds in jobs.values() for seed in seeds}
        return [
            Outcome(scores, self.play(0, jobs[gain], self.broken_control), np.zeros(len(scores)))
            for gain, scores in self.run(jobs).items()
        ]

    def race(self, episodes=1500, **options):
        def means(scores):
            return {each: own.mean() for each, own in scores.items()}

        return Race(self.run, means, SEARCHED, episodes, **options)

    def confirm(self, gains, episodes=1500):
        return Confirmation(self.outcomes, FRESH, episodes).test(gains, Nominee)


def idle(count):
    return [n * 1e-9 for n in range(1, count + 1)]


def search(world, gains):
    race = world.race()
    return world.confirm(race.finish(race.halving(gains, 1))[:3])


def test_the_one_real_gain_among_many_is_found_and_confirmed_alone():
    found = search(World(), [*idle(50), 1.5])
    assert [(each.candidate, each.is_answer) for each in found if each.confirmed] == [(1.5, True)]
    assert not set(found[0].seeds) & set(SEARCHED)


@pytest.mark.parametrize("anything", [0, 1], ids=["luck", "any change helps"])
def test_the_winners_of_idle_candidates_are_seldom_confirmed(anything):
    false = [any(n.confirmed for n in search(World(d, anything), idle(30))) for d in range(100)]
    assert sum(false) <= 5


def test_seeds_are_added_for_a_small_gain_and_only_within_the_budget():
    looks = []
    for draw in range(20):
        world = World(draw)
        [found] = world.confirm([0.45], episodes=900)
        assert world.episodes + len(world.known) <= 900
        looks += [found.looks] if found.confirmed else []
    assert len(looks) >= 14 and max(looks) > 1


def test_searches_side_by_side_share_one_budget_and_the_best_get_most_seeds():
    world = World()
    race = world.race(400)
    found = race.finish(race.halving([5, *idle(20)], 0.7), race.halving(range(10, 99), 0.7))
    assert world.episodes <= 400 and found[0] == 5
    assert len(race.scores[5]) == race.more > min(map(len, race.scores.values())) == race.few


def test_a_twin_is_ranked_without_episodes_of_its_own():
    world = World()
    race = world.race(twin=lambda gain: -gain)
    race.run = lambda jobs: {s * g: s * v for g, v in world.run(jobs).items() for s in (1, -1)}
    assert race.finish(race.heat([-9, 9, 3], 4, 1)) == [9, 3, -3, -9]
    assert world.episodes == 8


def test_an_episode_that_fails_sets_its_candidate_aside():
    race = World(broken={(9, 10)}).race()
    assert race.finish(race.halving([9, 5, 0], 1)) == [5] and race.failed == {9: 10}
    failed, sound = World(broken={(9, 1003)}).confirm([9, 5])
    assert (failed.failed_on, failed.confirmed, sound.confirmed) == (1003, False, True)


@pytest.mark.parametrize(("seeds", "confirmed"), [(FRESH[:1], True), (FRESH, False)])
def test_a_control_that_fails_earns_its_candidate_nothing(seeds, confirmed):
    [found] = World(broken_control={(0, seed) for seed in seeds}).confirm([5])
    assert found.confirmed == confirmed
