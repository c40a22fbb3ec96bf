import pytest
import torch

from hookedmesa import HookedMesaPolicy, InputError, evaluate, failures
from tests.helpers import cli_json
from tests.simulators.checks import (
    assert_diff_finds_the_region,
    assert_equals_own_loop,
    first_returns,
)
from tests.simulators.test_batched import WOBBLER

pytestmark = pytest.mark.simulators
CARTPOLE = {"env": "CartPole-v1", "simulator": "envpool"}


def balance(obs):
    return int(obs @ [0.3, 0.8, 8, 2] > 0)


def test_returns_equal_its_own_loop():
    import envpool

    pool = envpool.make_gymnasium("CartPole-v1", num_envs=8, seed=list(range(10000, 10008)))
    obs = [pool.reset()[0]]

    def step():
        obs[0], reward, fell, late, _ = pool.step(WOBBLER(torch.tensor(obs[0])).numpy())
        return reward, fell | late

    expected = first_returns(step, 500)
    assert_equals_own_loop(WOBBLER, expected, **CARTPOLE)
    assert_equals_own_loop(WOBBLER, expected, env=pool)
    assert len(evaluate(WOBBLER, seeds=[0, 2**32 - 1], **CARTPOLE).readouts["return"]) == 2


@pytest.mark.parametrize("setting", ["episodic_life", "reward_clip"])
def test_a_pool_must_play_whole_games_for_their_score(setting):
    # With ALE's ids registered, Pong-v5 must not be taken for one of them.
    pytest.importorskip("ale_py")
    with pytest.raises(InputError, match=f"{setting}=False"):
        evaluate(balance, env="Pong-v5", simulator="envpool", env_kwargs={setting: True})


def test_diff_finds_a_planted_region():
    assert_diff_finds_the_region(balance, lambda obs: 0, 2, 0.03, max_steps=60, **CARTPOLE)


def test_failures_knows_the_task():
    found = failures(lambda obs: int(obs @ [0.3, 0.8, 8, 2] > 1.5), budget=30_000, **CARTPOLE)
    assert "the cart leaves the right edge" in found.sentence


def test_the_command_passes_arguments_on():
    asked = "--env", "CartPole-v1", "--simulator", "envpool", "--env-kwargs", "max_episode_steps=17"
    assert "17.0" in str(cli_json("eval", "tests.simulators.test_envpool:balance", *asked))


def test_workers_give_the_same_episodes_and_info():
    def run(jobs):
        asked = {"env": "Hopper-v5", "simulator": "envpool", "info_readouts": ["x_position"]}
        return evaluate(hopper, seeds=32, jobs=jobs, **asked).readouts

    torch.manual_seed(0)
    hopper = HookedMesaPolicy(torch.nn.Sequential(torch.nn.Linear(11, 3), torch.nn.Tanh()))
    here, elsewhere = run(1), run(2)
    assert here.keys() == {"return", "steps", "x_position"} and here["x_position"].std() > 0
    for name in here:
        assert here[name].tolist() == elsewhere[name].tolist()
