"""What `diff` says must follow from its episodes."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium import spaces

from hookedmesa import ActionHead, GymEnvironment, HookedMesaPolicy, Pair, ablate, diff
from hookedmesa.analyses.diff.comparison import DiffPlan, comparing
from hookedmesa.analyses.diff.confirm import Scored, telling_score
from hookedmesa.analyses.diff.hybrids import Hybrids, Inputs, Parts, Schedule
from hookedmesa.analyses.diff.result import DiffResult
from hookedmesa.analyses.diff.run import diff_pair
from hookedmesa.analyses.diff.wording import Wording
from hookedmesa.analyses.pairs import prepare_pair
from hookedmesa.analyses.rules import Clause, Rule
from hookedmesa.analyses.search import Outcome
from tests.analyses.gap_kit import QUICK, STEPS, Echo, chain, task, written, wrong_where

SMALL = {"seeds": 16, "budget": 500}


def high(obs, clock):
    return obs[:, [3]] >= 0.4


def said(result):
    return " ".join(repr(result).split())


@pytest.mark.parametrize(
    ("better", "place", "opening"),
    [
        (None, None, "policy B has more miss_sum than policy A"),
        ("lower", 0, "policy A beats policy B on miss_sum (less is better)"),
        ("higher", 1, "policy B beats policy A on miss_sum,"),
    ],
)
def test_a_policy_is_only_called_better_where_that_way_is_known(better, place, opening):
    class Missing(Echo):
        def step(self, action):
            obs, reward, *ends, _ = super().step(action)
            return obs, 0.0, *ends, {"miss": -reward}

    env = {"env": Missing, "max_steps": STEPS, "info_readouts": ["miss:sum"], "readout": "miss_sum"}
    result = diff((written(), wrong_where(high)), better=better, **env, **SMALL)
    found = result.to_dict()
    assert (found["better"], found["direction"], found["call"]) == (place, better, "localized")
    assert result.sentence.startswith(opening)
    assert ('better="lower"' in result.sentence) == (better is None)
    assert f"closed when policy {'B' if place == 0 else 'A'} plays" in said(result)
    assert repr(DiffResult.from_json(found)) == repr(result)


@pytest.fixture(scope="module")
def words():
    trial, pair = prepare_pair(Pair.of(written(), wrong_where(high)), {"env": task(), "seeds": 2})
    with comparing(pair, trial, DiffPlan(400)) as compared:
        return Wording.of(compared)


def finding(words, share, scores, at_random, noise=0.01):
    """Of a gap of 1, with exactly those means in the two directions."""
    draws = noise * np.random.default_rng(0).normal(size=(2, 2, 64))
    draws -= draws.mean(axis=2, keepdims=True)
    ones = np.ones((2, 64))
    runs = [
        np.array([np.array([[rescue], [1 - breaking]]) + drawn, ones, share * ones])
        for (rescue, breaking), drawn in zip((scores, at_random), draws, strict=True)
    ]
    outcome = Outcome(*runs, ones * [[1], [0]])
    return words.finding(Scored(Rule.of(Clause(0, True, 0)), 0.01, [*range(64)], outcome))


@pytest.mark.parametrize(
    ("share", "scores", "at_random", "confirmed"),
    [
        (0.7, (0.69, 0.95), (0.6, 0.76), False),
        (0.7, (0.9, 0.9), (0.6, 0.76), True),
        (0.2, (0.7, 0.7), (0.66, 0.66), False),
        (0.2, (0.12, 0.98), (0.15, 0.3), False),
        (0.03, (0.2, 0.2), (0.03, 0.03), True),
    ],
)
def test_a_finding_must_say_more_than_its_share(words, share, scores, at_random, confirmed):
    found = finding(words, share, scores, at_random)
    assert found.scores["margin"].low > 0 and found.confirmed == confirmed


def test_each_direction_is_set_against_its_own_control(words):
    sentence = finding(words, 0.2, (0.83, 1), (0.13, 1.25)).sentence
    assert "83% of the gap (at random, 13%)" in sentence and "(at random, 125%)" in sentence


def test_a_score_over_the_whole_gap_is_only_read_where_its_interval_is(words):
    clear, noisy = ((0.1, (1.2, 1.2), (0.1, 0.1), noise) for noise in (0.01, 1))
    assert "policy B is the better policy" in finding(words, *clear).sentence
    assert "policy B gets more return" in finding(replace(words, direction=None), *clear).sentence
    assert finding(words, *noisy).confirmed and "100%" not in finding(words, *noisy).sentence
    assert "as little as" in finding(words, 0.1, (0.75, 0.75), (0.1, 0.1), 1).sentence


def test_a_steady_gap_counts_however_much_the_seeds_differ():
    class Uneven(Echo):
        def errors(self, action):
            return sum(super().errors(action)), 500 * float(self.seen[2])

    result = diff((written(), wrong_where(high)), env=task(Uneven), **SMALL)
    assert result.call == "localized" and f"over {result.gap_seeds} seeds" in result.sentence
    assert f"are over {result.gap_seeds} seeds" in result.replays[0].remark


def test_a_gap_that_the_searched_seeds_lack_gets_no_claims_from_them():
    class Elsewhere(Echo):
        def reset(self, *, seed=None, options=None):
            self.counts = seed < 30000
            return super().reset(seed=seed)

        def errors(self, action):
            return [error * self.counts for error in super().errors(action)]

    timid = written(lambda out, obs, clock: out - 0.3 * out.sign())
    result = diff((written(), timid), env=task(Elsewhere), **SMALL)
    assert "hardly show the gap" in result.sentence
    assert not any("takes over" in line for line in result.description)


@pytest.mark.slow
def test_a_takeover_is_told_where_it_is_clear():
    late = wrong_where(lambda obs, clock: (clock >= 4) & (clock <= 5), memory=True)
    told = " ".join(diff((written(), late), env=task(), **QUICK).description)
    assert "at step 4, it still closes over 70%" in told and "step 6, it closes under" in told


@pytest.mark.slow
def test_the_whole_losing_region_is_named_beside_one_that_wins():
    class Mixed(Echo):
        def errors(self, action):
            return float(action[0]) * (5 if self.seen[2] >= 0.2 else -2), 0.0

    pair = [written(lambda out, obs, clock, to=to: 0 * out + to) for to in (0, 1)]
    [clause] = diff(tuple(pair), env=task(Mixed), seeds=32, budget=2000).found[0].where["rule"]
    assert (clause["channel"], clause["op"]) == (2, ">=")
    assert clause["threshold"] == pytest.approx(0.2, abs=0.15)
    assert len(f"{clause['threshold']:.10g}") <= 5


@pytest.mark.slow
@pytest.mark.parametrize("source", ["channel", "info", "signal"])
def test_readings_that_are_nan_or_infinite_are_searched_shown_and_saved(source):
    def reading(value):
        return np.select([value > 0.9, value > 0.8, value < -0.9], [np.nan, np.inf, -np.inf], value)

    class Patchy(Echo):
        observation_space = spaces.Box(-np.inf, np.inf, (4,))

        def observe(self):
            obs = super().observe().copy()
            obs[3] = reading(obs[3]) if source == "channel" else obs[3]
            return obs

        def step(self, action):
            *stepped, _ = super().step(action)
            return *stepped, {"level": float(reading(self.seen[2:].mean() * 2))}

    def policy(flawed):
        def change(out, obs, clock):
            level = obs[:, [3]] if source == "channel" else obs[:, 2:].sum(dim=1, keepdim=True)
            return torch.where(level < 0.4, obs[:, :2], (1 - 2 * flawed) * obs[:, :2])

        return written(change)

    signals = {"own": lambda step: reading(step.obs[:, 2:].sum(dim=1).numpy())}
    env = GymEnvironment(Patchy, max_steps=STEPS)
    if source == "signal":
        env = task(type("Bare", (Patchy,), {"step": lambda *a: (*Echo.step(*a)[:4], {})}))
    given = signals if source == "signal" else {}
    result = diff((policy(False), policy(True)), env=env, signals=given, **QUICK)
    [clause] = result.found[0].where["rule"]
    assert result.call == "localized" and "(or NaN)" in result.sentence and clause["or_nan"]
    assert (clause["op"], clause["threshold"]) == (">=", pytest.approx(0.4, abs=0.05))
    if source == "channel":
        assert "not drawn" in result.plot("finding-1").axes[0].get_xlabel()
        assert json.loads((result.save("run") / "manifest.json").read_text())


@pytest.mark.slow
def test_signals_that_the_search_left_out_are_named():
    signals = {f"noise {n}": lambda step, n=n: (step.obs[:, 2] * n).sin() for n in range(9, 49)}
    result = diff((written(), wrong_where(high)), env=task(), signals=signals, **SMALL)
    assert len(result.not_searched) > 16 and "channel 3" not in result.not_searched
    assert any(f"did not try {result.not_searched[0]}" in b.text for b in result.describe())


def test_a_reward_term_that_only_one_policy_is_paid_is_described():
    class Fined(Echo):
        def step(self, action):
            obs, reward, *ends, _ = super().step(action)
            return obs, reward, *ends, {"penalty": 1.0} if reward < -1e-4 else {}

    result = diff((written(), written(lambda out, *_: out + 0.1)), env=task(Fined), **SMALL)
    assert "penalty 0 against 12" in said(result)


@pytest.mark.parametrize(
    ("kind", "fresh", "call", "test"),
    [
        (Inputs, False, "localized", "scrambling"),
        (Schedule, True, "localized", "the control for handing over"),
        ((Rule, Parts), True, "partial", "handing over"),
        ((Rule, Parts, Inputs), False, "spread", "handing over"),
    ],
)
def test_an_episode_that_fails_costs_its_test_and_is_named(monkeypatch, kind, fresh, call, test):
    def failing(hybrids, jobs):
        found = run(hybrids, jobs)
        for (candidate, seeds), runs in zip(jobs, found, strict=True):
            if isinstance(candidate, kind) and (seeds[0] == 10000 if fresh else seeds[0] >= 30000):
                runs.scores[0, 0] = np.nan
                failed.add(seeds[0])
        return found

    run, failed = Hybrids.run, set()
    monkeypatch.setattr(Hybrids, "run", failing)
    worse = written(lambda out, obs, clock: out * torch.tensor([1, 0]))
    result = diff((written(), worse), env=task(), **QUICK)
    assert result.call == call and {each.seed for each in result.failed} == failed
    assert any(each.test.startswith(test) for each in result.failed)
    assert f"(seed {result.failed[0].seed})" in said(result)
    assert all(np.isfinite(s.value) for each in result.found for s in each.scores.values())
    assert DiffResult.from_json(result.to_dict()).failed == result.failed


@pytest.mark.parametrize(("chance", "closed"), [(0.1, 0.15), (0.7, 0.8), (0.9, 0.97)])
def test_a_place_must_hold_clearly_more_than_any_of_its_size(chance, closed):
    assert closed < telling_score(chance) <= chance + 0.15


@pytest.mark.parametrize("options", [{"obs_clip": 0.3}, {"obs_mean": [0.5, 0.5, 0, 0]}])
def test_a_normaliser_that_differs_is_named_and_equal_weights_are_not(options):
    pair = chain(), HookedMesaPolicy(chain().net, head="clip", **options)
    trial, ready = prepare_pair(Pair.of(*pair), {"env": task(), "seeds": 16})
    [found] = diff_pair(ready, trial, DiffPlan(500, only_weights=True)).found
    assert (found.condition, found.confirmed) == ("the observation normalisers", True)


def test_an_action_with_a_wide_range_does_not_drown_the_others():
    class Wide(Echo):
        action_space = spaces.Box(np.float32([-1, 0]), np.float32([1, 1000]))

        def errors(self, action):
            return 0.0, 0.0

    head = ActionHead("clip", [-1, 0], [1, 1000], unit_clip=True)
    sound, flipped = (HookedMesaPolicy(chain((1, 1, 0.5)).net, head=head) for _ in range(2))
    flipped.net[4].weight.data[0] *= -1
    assert "They do not act alike" in diff((sound, flipped), env=task(Wide), **SMALL).sentence
    ranked = ablate(sound, channels=True, top=1, env=task(Wide), seeds=4).cells
    assert ranked["target"][0] == "channel 0"
