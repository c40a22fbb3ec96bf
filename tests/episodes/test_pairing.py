"""Environments as people write them: unseeded, on global streams, or refilling one buffer."""

import random
import threading
import time
from itertools import count
from typing import ClassVar

import gymnasium
import numpy as np
import pytest
import torch

from hookedmesa import (
    Batch,
    Environment,
    GymEnvironment,
    InputError,
    Moment,
    ablate,
    check_environment,
    evaluate,
    patch,
    rollout,
    subspace,
    verdict,
)
from tests.helpers import random_policy
from tests.networks import Walk

POLICY = random_policy((4, 8, 8, 2))


def alone(make, seed):
    env, total, ended = make(), 0.0, False
    obs, _ = env.reset(seed=seed)
    while not ended:
        obs, reward, ended, _, _ = env.step(POLICY(obs).detach().numpy())
        total += reward
    return total


def on_a_global_stream(seed_it, draw):
    class Global(Walk):
        def reset(self, *, seed=None, options=None):
            seed_it(seed)
            return super().reset(seed=seed)

        def step(self, action):
            self.state += draw()
            return super().step(action)

    return Global


class OneSimulator(Walk):
    shared = np.zeros(4)
    state = property(lambda self: self.shared, lambda self, value: np.copyto(self.shared, value))


class OneBuffer(Walk):
    buffer, info = np.zeros(4, np.float32), {}

    def step(self, action):
        obs, reward, ended, _, _ = super().step(action)
        self.buffer[:], self.info["paid"] = obs, [reward]
        return self.buffer, reward, ended, False, self.info


@pytest.mark.parametrize(
    "make",
    [
        on_a_global_stream(np.random.seed, np.random.normal),
        on_a_global_stream(random.seed, random.random),
        on_a_global_stream(torch.manual_seed, lambda: torch.randn(()).item()),
        OneSimulator,
        OneBuffer,
    ],
    ids=["numpy", "random", "torch", "one simulator", "one buffer"],
)
def test_copies_that_share_something_each_get_their_own_episode(make):
    found = evaluate(POLICY, env=make, seeds=range(5))
    assert found.readouts["return"] == pytest.approx([alone(make, s) for s in range(5)], abs=1e-5)
    assert "does not repeat" not in str(found)


def test_each_step_keeps_its_own_info():
    env = GymEnvironment(OneBuffer, {"paid": lambda run: sum(i["paid"][0] for i in run.infos)})
    episodes = rollout(POLICY, range(5), env=env)
    assert episodes.readouts["paid"] == pytest.approx(episodes.readouts["return"])
    assert episodes.infos["paid"][..., 0].equal(episodes.rewards)


@pytest.mark.slow
def test_without_repeats_only_what_needs_no_pairing_is_reported():
    other_seeds, worse = count(), random_policy((4, 8, 8, 2))
    worse.net[2].bias.data -= 2 * worse.net[4].weight.data[0].sign()

    class Unseeded(Walk):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=next(other_seeds))

    options = {"env": GymEnvironment(Unseeded), "seeds": 200}
    assert "one at a time" in str(evaluate(POLICY, env=Unseeded, seeds=4))
    options["env"].max_rows = 256
    result = patch((POLICY, worse), **options)
    assert (result.audited.locus, result.registered) == ("net.3", None)
    assert "does not repeat" in " ".join(result.run.notes)
    assert result.cells["median_patch_success_return"].isna().all()
    folder = result.save("run")
    assert verdict(folder).cells["median_patch_success_return"].isna().all()
    assert verdict(folder / "axis-b-patch-aggregate.csv").audited == result.audited
    assert list(subspace((POLICY, worse), layer="net.3", ranks=[1], **options).shapes) == [
        "audited"
    ]
    with pytest.raises(InputError, match="does not repeat"):
        patch((POLICY, worse), protocol="registered", **options)


@pytest.mark.parametrize("name", ["seed", "align", "distance_between", "return_low", "alignment"])
def test_a_readout_cannot_take_the_name_of_a_column(name):
    with pytest.raises(InputError, match=name):
        GymEnvironment(Walk, {name: lambda run: 0})


def steady(obs):
    return np.full(2, 0.25)


class Jackpot(Walk):
    """All copies share a prize, which only a run of steady pushes wins."""

    prize: ClassVar[list[float]] = [0.0]

    def reset(self, *, seed=None, options=None):
        self.prize[0], self.run = float(seed), 0
        return super().reset(seed=seed)

    def step(self, action):
        self.run = self.run + 1 if action[0] == 0.25 else 0
        obs, _, *rest = super().step(action)
        return obs, self.prize[0] * (self.run == 2), *rest


def test_shared_state_that_only_the_second_agent_reaches():
    both = evaluate([POLICY, steady], env=Jackpot, seeds=range(1, 9))
    won = both.each[1].readouts
    assert won["return"].tolist() == (np.arange(1, 9) * (won["steps"] > 1)).tolist()
    assert "one at a time" in str(both)


def test_shared_state_that_only_an_info_shows():
    class Counting(Walk):
        counts: ClassVar[list[int]] = [0]

        def reset(self, *, seed=None, options=None):
            self.counts[0] = 0
            return super().reset(seed=seed)

        def step(self, action):
            self.counts[0] += 1
            return *super().step(action)[:4], {"steps": {"so far": self.counts[0]}}

    episodes = rollout(POLICY, range(5), env=Counting)
    assert [own[-1]["steps"]["so far"] for own in episodes.infos] == [*episodes.readouts["steps"]]


def test_a_clock_in_info_is_no_fault():
    class Timed(Walk):
        def step(self, action):
            return *super().step(action)[:4], {"clock": time.perf_counter()}

    assert not evaluate(POLICY, env=Timed, seeds=8).run.notes


def test_hooks_see_each_step_once_or_the_run_stops():
    seen = []
    hooks = [("net.1", lambda h, hook: seen.append(len(h)))]
    episodes = rollout(POLICY, range(5), env=OneSimulator, fwd_hooks=hooks)
    assert seen == [1] * int(episodes.alive.sum())
    with pytest.raises(InputError, match="max_rows"):
        rollout(
            POLICY, range(1, 6), env=Jackpot, fwd_hooks=[("action", lambda a, hook: 0 * a + 0.25)]
        )


class SeededWhenMade(Walk):
    def __init__(self):
        super().__init__()
        self.np_random = np.random.default_rng(7)

    def reset(self, *, seed=None, options=None):
        return super().reset()


def test_an_environment_that_ignores_its_seed_is_refused_and_a_fixed_one_is_noted():
    with pytest.raises(InputError, match="every seed gave the same episode"):
        evaluate(POLICY, env=SeededWhenMade, seeds=8)
    fixed = evaluate(lambda obs: 1, env="FrozenLake-v1", env_kwargs={"is_slippery": False}, seeds=8)
    assert "Every seed gave the same episode" in " ".join(fixed.run.notes)


class Points(Batch):
    def __init__(self, seeds, streams):
        self.streams = streams(seeds)
        self.place = np.array([each.normal(size=4) for each in self.streams])

    def observe(self):
        return self.place

    def step(self, action):
        self.place[:, :2] += action + [each.normal(size=2) for each in self.streams]
        return -np.abs(self.place[:, 0]), np.abs(self.place[:, 1]) > 2

    def keep(self, rows):
        self.place, self.streams = self.place[rows], [self.streams[n] for n in rows]


class Plane(Environment):
    observation_space, action_space = Walk().observation_space, Walk().action_space
    max_steps = 9

    def __init__(self, streams=lambda seeds: [np.random.default_rng(seed) for seed in seeds]):
        self.streams = streams

    def start(self, seeds, device):
        return Points(seeds, self.streams)


def one_stream_for_the_batch(seeds):
    return [np.random.default_rng(seeds[0])] * len(seeds)


def test_an_environment_of_ones_own_runs_in_numpy():
    check_environment(POLICY, env=Plane())
    together = rollout(POLICY, range(6), env=Plane())
    assert len(set(together.readouts["steps"])) > 1
    assert not together.observations[:, 0].equal(together.observations[:, 1])
    assert (
        rollout(POLICY, [together.moment(4, -1)], env=Plane()).rewards.sum()
        == together.rewards[4].sum()
    )
    found = ablate(POLICY, env=Plane(), seeds=4)
    assert found.run.settings["env"]["name"] == "Plane" and not found.run.notes


def test_an_environment_of_ones_own_that_does_not_pair_is_found_out():
    with pytest.raises(InputError, match="affect one another"):
        check_environment(POLICY, env=Plane(one_stream_for_the_batch))
    sound, mended = (
        evaluate(POLICY, env=e, seeds=6) for e in (Plane(), Plane(one_stream_for_the_batch))
    )
    assert sound.readouts["return"].tolist() == mended.readouts["return"].tolist()
    unseeded = Plane(lambda seeds: [np.random.default_rng() for _ in seeds])
    with pytest.raises(InputError, match="does not repeat"):
        check_environment(POLICY, env=unseeded)
    with pytest.raises(InputError, match="no arm can branch"):
        rollout(POLICY, [Moment(0, torch.zeros(1, 2))], env=unseeded)
    # Its `keep` lets two rows draw from one stream.
    (copying := Plane()).copies_rows = True
    with pytest.raises(InputError, match=r"copies|affect one another"):
        check_environment(lambda obs: -obs[:2] / 2, env=copying, seeds=range(4, 12))


def test_a_batch_that_loses_count_of_its_rows_is_named(monkeypatch):
    monkeypatch.setattr(Points, "keep", lambda self, rows: None)
    with pytest.raises(InputError, match=r"Points.observe gave shape \(8, 4\)"):
        evaluate(POLICY, env=Plane(), seeds=8)


@pytest.fixture
def another_thread():
    stop = threading.Event()
    threading.Thread(target=stop.wait).start()
    yield
    stop.set()


@pytest.mark.usefixtures("another_thread")
def test_another_threads_draw_is_not_laid_to_the_environment():
    steps = count()

    class Interrupted(Walk):
        def step(self, action):
            if next(steps) == 30:
                thread = threading.Thread(target=random.random)
                thread.start()
                thread.join()
            return super().step(action)

    notes = evaluate(POLICY, env=Interrupted, seeds=range(12)).to_dict()["notes"]
    assert next(steps) > 30
    assert not any("one at a time" in note for note in notes)


@pytest.mark.parametrize("has_threads", [False, True])
def test_a_rare_draw_from_a_global_stream_is_seen(has_threads, request):
    if has_threads:
        request.getfixturevalue("another_thread")

    class Gusty(Walk):
        def reset(self, *, seed=None, options=None):
            np.random.seed(seed)
            return super().reset(seed=seed)

        def step(self, action):
            self.state += np.random.normal() if self.np_random_seed == 5 else 0
            return super().step(action)

    found = evaluate(POLICY, env=Gusty, seeds=range(12))
    assert any("global random stream" in note for note in found.to_dict()["notes"])
    assert found.readouts["return"][5] == pytest.approx(alone(Gusty, 5), abs=1e-5)


def test_an_instance_that_closes_what_the_others_use():
    line = {"open": False}

    class Connected(Walk):
        def reset(self, *, seed=None, options=None):
            line["open"] = True
            return super().reset(seed=seed)

        def step(self, action):
            assert line["open"]
            return super().step(action)

        def close(self):
            line["open"] = False

    found = evaluate(POLICY, env=Connected, seeds=range(6)).readouts["return"]
    assert found == pytest.approx([alone(Walk, seed) for seed in range(6)], abs=1e-5)


def test_an_id_of_ones_own_around_a_known_simulator_is_not_known():
    gymnasium.register("Around-v0", "tests.episodes.test_pairing:around_cartpole")
    assert not GymEnvironment("Around-v0").stepping.is_known
    assert GymEnvironment("CartPole-v1").stepping.is_known


def around_cartpole():
    return gymnasium.make("CartPole-v1")
