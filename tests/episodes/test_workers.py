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
    Basis,
    HookedMesaPolicy,
    InFeatures,
    InputError,
    Intervention,
    Trial,
    ablate,
    diff,
    evaluate,
    patch,
    rollout,
    sweep,
    workers,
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
    """Its `info` holds what `at_reset` makes of its seed."""

    def __init__(self, at_reset=lambda seed: None):
        super().__init__(gymnasium.make("Pendulum-v1", max_episode_steps=15))
        self.at_reset = at_reset

    def reset(self, *, seed=None, options=None):
        self.extra = self.at_reset(seed)
        return super().reset(seed=seed)

    def step(self, action):
        *stepped, _ = super().step(action)
        return *stepped, {"extra": self.extra}


@pytest.fixture
def pools(monkeypatch):
    """Whether each pool that is started forks."""
    started, begin = [], workers._Pool.__init__
    monkeypatch.setattr(workers._Pool, "__init__", lambda *a: started.append(a[2]) or begin(*a))
    monkeypatch.setattr(workers, "cpu_count", lambda: 2)
    return started


def test_a_rollout_on_workers_equals_one_in_this_process(pools):
    torch.manual_seed(0)
    policy = HookedMesaPolicy(nn.Sequential(nn.Linear(4, 2)), head="argmax")
    here, there = (
        rollout(policy, range(40), env="CartPole-v1", names_filter="net.0", jobs=n) for n in (1, 3)
    )
    assert pools == [True] and len(set(here.readouts["steps"])) > 1
    for name in ("observations", "actions", "rewards", "alive"):
        assert getattr(here, name).equal(getattr(there, name))
    assert here.cache["net.0"].equal(there.cache["net.0"])


@pytest.mark.slow
def test_by_default_workers_take_only_long_work_without_the_users_code(pools):
    evaluate(actor(), **SHORT)
    evaluate(lambda obs: 0, env="CartPole-v1")
    evaluate(actor(), env=Watched, seeds=200)
    assert not pools
    diff(unlike_pair(), env="Pendulum-v1", max_steps=50, seeds=128, budget=1100)
    assert pools == [True]


@pytest.mark.parametrize(
    "analysis",
    [
        lambda **options: ablate(actor(), **options),
        lambda **options: patch(unlike_pair(), explain=False, **options),
    ],
)
def test_results_do_not_depend_on_the_number_of_workers(analysis):
    assert analysis(jobs=1, **SHORT).to_dict() == analysis(jobs=3, **SHORT).to_dict()


@pytest.mark.slow
def test_diff_is_the_same_in_one_process_on_workers_and_on_a_dask_cluster(tmp_path):
    from distributed import LocalCluster

    # The cluster's workers have never heard of this id.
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
        with pytest.raises(InputError, match="cannot be sent to a worker"):
            evaluate(actor(), env=lambda: Watched(lambda seed: lock.locked()), dask=address)


def test_the_users_own_functions_see_every_row(pools):
    seen, options = [], SHORT | {"seeds": 40, "jobs": 2}
    watching = Intervention("net.1", when=lambda step: bool(seen.append(len(step.rows))))
    inside = InFeatures(Basis.random(8, 1), lambda own, _: seen.append(len(own)) or own)
    for arm in ([watching], [Intervention("net.1", inside)]):
        sweep(actor(), [arm], Trial.of(**options))
    rollout(actor(), fwd_hooks=[("net.1", lambda h, hook: seen.append(len(h)))], **options)
    assert seen == [40] * 45 and not pools


def on_two(env, **options):
    return evaluate(actor(), env=env, seeds=range(16), jobs=2, **options).readouts


def test_an_environment_that_cannot_be_sent_stays_here(caplog, pools):
    lock = threading.Lock()
    assert on_two(lambda: Watched(lambda seed: lock.locked()))["steps"].tolist() == [15] * 16
    assert "cannot be sent to a worker" in caplog.text and not pools


@pytest.mark.slow
def test_the_users_environment_is_built_anew_on_workers_and_checked(caplog, pools):
    Path("tables.py").write_text(
        "import gymnasium\nSCALE = 1\n\ndef make():\n"
        "    env = gymnasium.make('Pendulum-v1', max_episode_steps=15)\n"
        "    return gymnasium.wrappers.TransformReward(env, lambda reward: SCALE * reward)\n"
    )
    plain = on_two("tables:make")["return"]
    assert pools == [False] and not caplog.text
    # A new process would not know of this, had it imported the module.
    sys.modules["tables"].SCALE = 2
    assert on_two("tables:make")["return"].tolist() == (2 * plain).tolist()
    assert not caplog.text
    stream = np.random.default_rng(0)
    drawn = on_two(lambda: Watched(lambda seed: stream.random()), info_readouts=["extra"])
    assert len(set(drawn["extra"])) == 16


def test_workers_share_the_cores_out_among_their_simulators(monkeypatch):
    monkeypatch.setattr(workers, "cpu_count", lambda: 16)
    with workers.open_workers(3, forks=True) as pool:
        assert (workers.own_cores(), pool.submit(workers.own_cores).result()) == (16, 5)


@pytest.mark.slow
def test_a_workers_death_is_a_clear_error():
    def die(seed, parent=os.getpid()):  # noqa: B008
        if seed == 5 and os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(ChildProcessError, match="A worker process died"):
        on_two(lambda: Watched(die))
    assert not multiprocessing.active_children()


# Without `if __name__ == "__main__"`, as scripts are written.
ENDLESS = """
import signal, time, gymnasium, torch, hookedmesa

# A job that a shell starts in the background ignores Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)

class Slow(gymnasium.Wrapper):
    def reset(self, *, seed=None, options=None):
        if seed < 16:
            print("running", flush=True)
            time.sleep(600)
        return super().reset(seed=seed)

policy = hookedmesa.HookedMesaPolicy(torch.nn.Linear(4, 2), head="argmax")
make = lambda: Slow(gymnasium.make("CartPole-v1"))
hookedmesa.evaluate(policy, seeds=range(16), env=make, jobs=2)
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_its_parent(ending):
    Path("endless.py").write_text(ENDLESS)
    with psutil.Popen([sys.executable, "endless.py"], stdout=subprocess.PIPE) as script:
        assert script.stdout.readline().startswith(b"running")
        workers = script.children()
        script.send_signal(ending)
        # The pipe ends once every process that holds it has.
        script.communicate(timeout=60)
    assert workers
