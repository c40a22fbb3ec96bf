"""Episodes on workers: the same results, clear errors, and no process left behind."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
import torch
from gymnasium.envs.classic_control import PendulumEnv
from torch import nn

from hookedmesa import (
    HookedMesaPolicy,
    InputError,
    Intervention,
    Trial,
    ablate,
    diff,
    evaluate,
    patch,
    rollout,
    sweep,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Workers are forks.")
SHORT = {"env": "Pendulum-v1", "max_steps": 15, "seeds": 16}


def actor(seed=0, width=8):
    torch.manual_seed(seed)
    layers = nn.Linear(3, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
    return HookedMesaPolicy(nn.Sequential(*layers), head="identity")


def unlike_pair(width=8):
    first, second = actor(0, width), actor(0, width)
    with torch.no_grad():
        second.net[4].bias += 2
    return first, second


class Watched(gymnasium.Wrapper):
    """Says in `info` which process steps it, and calls `at_reset` with its seed."""

    def __init__(self, at_reset=lambda seed: None):
        super().__init__(gymnasium.make("Pendulum-v1", max_episode_steps=15))
        self.at_reset = at_reset

    def reset(self, *, seed=None, options=None):
        self.extra = self.at_reset(seed)
        return super().reset(seed=seed)

    def step(self, action):
        *stepped, _ = super().step(action)
        return *stepped, {"pid": os.getpid(), "extra": self.extra}


def processes(episodes):
    return {own[0]["pid"] for own in episodes.infos}


def test_a_rollout_on_workers_equals_one_in_this_process():
    here, there = (
        rollout(actor(), range(40), env=lambda: Watched(), names_filter="net.1", jobs=jobs)
        for jobs in (1, 3)
    )
    assert processes(here) == {os.getpid()} and len(processes(there)) == 3
    for name in ("observations", "actions", "rewards", "alive"):
        assert getattr(here, name).equal(getattr(there, name))
    assert here.cache["net.1"].equal(there.cache["net.1"])
    assert not multiprocessing.active_children()
    alone = rollout(actor(), [7], env=Watched)
    torch.testing.assert_close(there.observations[7], alone.observations[0], atol=1e-4, rtol=0)


def test_workers_are_used_by_default_only_for_long_work(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    for seconds, expected in ((0.0, 1), (60.0, 2)):
        monkeypatch.setattr("hookedmesa.GymEnvironment.rough_seconds", lambda *_, s=seconds: s)
        assert len(processes(rollout(actor(), range(16), env=Watched))) == expected


@pytest.mark.parametrize(
    "analysis",
    [
        lambda **options: ablate(actor(), **options),
        lambda **options: patch(unlike_pair(), explain=False, **options),
    ],
)
def test_results_do_not_depend_on_the_number_of_workers(analysis):
    assert analysis(jobs=1, **SHORT).to_dict() == analysis(jobs=3, **SHORT).to_dict()


def test_diff_is_the_same_in_one_process_in_forks_and_on_a_dask_cluster(tmp_path):
    from distributed import LocalCluster

    # The cluster's workers have never heard of this id, and the layers are wide enough to pack.
    class Thrifty(PendulumEnv):
        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, -float(abs(action[0]) * (obs[1] > 0)), *rest

    gymnasium.register("Mine-v0", Thrifty)
    options = SHORT | {"env": "Mine-v0", "budget": 500}
    alone = diff(unlike_pair(192), jobs=1, **options).to_dict()
    assert alone["findings"]
    assert diff(unlike_pair(192), jobs=2, **options).to_dict() == alone
    local = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    with LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster:
        address = cluster.scheduler_address
        assert diff(unlike_pair(192), dask=address, **options).to_dict() == alone
        assert cluster.scheduler.n_tasks > 10
        tasks = cluster.scheduler.n_tasks
        on_field = (ablate("small-reward", units=[1], seeds=4, dask=a) for a in (None, address))
        assert next(on_field).to_dict() == next(on_field).to_dict()
        assert cluster.scheduler.n_tasks > tasks
        lock = threading.Lock()
        with pytest.raises(InputError, match="cannot be sent to Dask"):
            evaluate(actor(), env=lambda: Watched(lambda seed: lock.locked()), dask=address)


@pytest.mark.parametrize("width", [64, 192])
def test_an_episode_is_the_same_in_any_batch(width):
    many, *few = (
        evaluate(actor(0, width), env="Pendulum-v1", max_steps=30, seeds=n) for n in (70, 1, 5)
    )
    for each in few:
        returns = each.readouts["return"]
        assert np.array_equal(returns, many.readouts["return"][: len(returns)])


def by_whole_batches(env):
    return evaluate(actor(), env=env, seeds=range(16), jobs=2, info_readouts=["pid"]).readouts


def by_simulators(env):
    episodes = rollout(actor(), range(16), env=env, jobs=2)
    return episodes.readouts | {"pid": [own[0]["pid"] for own in episodes.infos]}


BOTH_WAYS = pytest.mark.parametrize("run", [by_whole_batches, by_simulators])


def test_episodes_that_end_at_different_steps_keep_their_rows():
    torch.manual_seed(0)
    policy = HookedMesaPolicy(nn.Linear(4, 2), head="argmax")
    here, there = (rollout(policy, range(9), env="CartPole-v1", jobs=jobs) for jobs in (1, 4))
    assert len(set(here.readouts["steps"])) > 1
    assert here.observations.equal(there.observations) and here.alive.equal(there.alive)


def test_the_users_own_functions_see_every_row():
    seen = []
    watching = Intervention("net.1", when=lambda step: bool(seen.append(len(step.rows))))
    sweep(actor(), [[watching]], Trial.of(env=Watched, seeds=40, jobs=2))
    hooks = [("net.1", lambda h, hook: seen.append(len(h)))]
    assert len(processes(rollout(actor(), range(40), env=Watched, fwd_hooks=hooks, jobs=2))) == 2
    assert seen == [40] * 30


@BOTH_WAYS
def test_what_a_worker_cannot_do_is_done_here(run):
    assert set(run(Watched)["pid"]) != {os.getpid()}
    drawing = run(lambda: Watched(lambda seed: np.random.random() if seed < 16 else 0.0))
    assert set(drawing["pid"]) == {os.getpid()}
    with pytest.raises(ZeroDivisionError):
        run(lambda: Watched(lambda seed: 1 / (seed - 5)))


def test_an_info_that_cannot_be_pickled_late_in_an_episode_changes_nothing():
    class Late(Watched):
        def step(self, action):
            self.extra = threading.Lock() if self.env._elapsed_steps == 9 else None
            return super().step(action)

    assert np.array_equal(by_simulators(Late)["return"], by_simulators(Watched)["return"])


def test_an_environment_that_differs_in_a_fork_stays_here(caplog):
    parent = os.getpid()

    def make():
        return gymnasium.wrappers.TransformReward(Watched(), lambda r: r + (os.getpid() != parent))

    assert processes(rollout(actor(), range(16), env=make, jobs=2)) == {parent}
    assert "does not work in a forked process" in caplog.text


@BOTH_WAYS
def test_a_workers_death_is_a_clear_error(run):
    def die(seed):
        if seed == 5 and multiprocessing.parent_process():
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(ChildProcessError, match="A worker process died"):
        run(lambda: Watched(die))
    assert not multiprocessing.active_children()


# Without `if __name__ == "__main__"`, as scripts are written.
ENDLESS = """
import time, gymnasium, torch, hookedmesa

class Slow(gymnasium.Wrapper):
    def reset(self, *, seed=None, options=None):
        if seed < 16:
            print("running", flush=True)
            time.sleep(600)
        return super().reset(seed=seed)

policy = hookedmesa.HookedMesaPolicy(torch.nn.Linear(4, 2), head="argmax")
make = lambda: Slow(gymnasium.make("CartPole-v1"))
hookedmesa.FUNCTION(policy, seeds=range(16), env=make, jobs=2)
"""


@pytest.mark.parametrize(
    ("function", "ending"),
    [("evaluate", signal.SIGINT), ("rollout", signal.SIGINT), ("evaluate", signal.SIGKILL)],
)
def test_no_worker_outlives_its_parent(function, ending):
    Path("endless.py").write_text(ENDLESS.replace("FUNCTION", function))
    with psutil.Popen([sys.executable, "endless.py"], stdout=subprocess.PIPE) as script:
        assert script.stdout.readline().startswith(b"running")
        workers = script.children()
        script.send_signal(ending)
        # The pipe ends once every process that holds it has.
        script.communicate(timeout=60)
    assert workers
