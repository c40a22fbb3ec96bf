import numpy as np
import pytest
import torch

from hookedmesa import BatchedEnvironment, repair
from tests.simulators.checks import (
    assert_diff_finds_the_region,
    assert_equals_own_loop,
    first_returns,
    linear,
)
from tests.simulators.test_batched import WOBBLER
from tests.simulators.test_envpool import balance

pytestmark = pytest.mark.simulators
SEEDS = np.arange(10000, 10008)


@pytest.mark.parametrize("task", ["CartPole-v1", "Breakout-MinAtar"])
def test_gymnax_equals_its_own_loop(task):
    import gymnax
    import jax

    env, params = gymnax.make(task)
    keys, clock = jax.vmap(jax.random.PRNGKey)(SEEDS), iter(range(500))
    now = list(jax.vmap(env.reset, (0, None))(keys, params))

    def act(obs):
        return int(WOBBLER(torch.tensor(obs)) if obs.ndim == 1 else obs[..., 1].argmax() % 3)

    def step():
        drawn = jax.vmap(jax.random.fold_in, (0, None))(keys, next(clock))
        actions = np.array([act(obs) for obs in np.array(now[0])])
        *now[:], reward, ended, _ = jax.vmap(env.step, (0, 0, 0, None))(
            drawn, now[1], actions, params
        )
        return reward, ended

    assert_equals_own_loop(act, first_returns(step, 80), env=(env, params), max_steps=80)


def test_diff_and_repair_run_on_gymnax():
    options = {"env": "CartPole-v1", "simulator": "gymnax", "max_steps": 60}
    assert_diff_finds_the_region(balance, lambda obs: 0, 2, 0.03, **options)
    leaner = repair(
        lambda obs: balance(np.add(obs, [0, 0, 0.25, 0])), budget=20_000, seeds=16, **options
    )
    assert leaner.repaired


def test_a_playground_task():
    import jax
    from mujoco_playground import registry

    env = registry.load("CartpoleBalance", config_overrides={"impl": "jax"})
    policy, own_step = linear([[0.1, 0, 3, 0.2, 0.5]], "tanh"), jax.jit(jax.vmap(env.step))
    state = [jax.jit(jax.vmap(env.reset))(jax.vmap(jax.random.PRNGKey)(SEEDS))]

    def step():
        state[0] = own_step(
            state[0], policy(torch.tensor(np.array(state[0].obs))).numpy(force=True)
        )
        return state[0].reward, state[0].done

    batched = BatchedEnvironment(env, max_steps=30)
    assert_equals_own_loop(policy, first_returns(step, 30), env=batched)
    assert_diff_finds_the_region(lambda obs: [0.0], lambda obs: [1.0], 0, 0.0, env=batched)
