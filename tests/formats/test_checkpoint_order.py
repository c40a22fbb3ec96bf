from pathlib import Path

import pytest

from hookedmesa.formats.checkpoints import OrderError, checkpoints_in, in_training_order


def paths(names):
    return [Path(f"{name}.pt") for name in names.split()]


@pytest.mark.parametrize(
    ("names", "steps"),
    [
        ("a2c_900_score_7 a2c_1000_score_-2.5", [900, 1000]),
        ("td3_80_steps_95 td3_100_steps_20", [80, 100]),
        ("sparse_reward_80_steps sparse_reward_100_steps", [80, 100]),
        ("net_80_0.9 net_100_0.25", [80, 100]),
        ("sac_900_000 sac_1_200_000", [900_000, 1_200_000]),
        ("sac_900 sac_2.5k sac_1e6 sac_1.25M", [900, 2500, 10**6, 1_250_000]),
        ("epoch=2-step=90 epoch=2-step=100 epoch=3-step=110", [90, 100, 110]),
        ("epoch=9-val_mse=3 epoch=10-val_mse=1", [9, 10]),
        ("90k/agent 1M/agent", [90_000, 10**6]),
        ("90/agent_90 100/agent_100", [90, 100]),
        ("Hopper-v4_seed_3_90 Hopper-v4_seed_3_100 final", [90, 100, None]),
        ("ppo_90 ppo_100 ppo", [90, 100, None]),
        ("ppo_lr_3e-4_200 ppo_lr_3e-4_1000", [200, 1000]),
        ("net_it9 net_it10", [9, 10]),
        ("net_9_4500 net_10_5000", [None, None]),
    ],
)
def test_the_order_does_not_depend_on_the_order_given(names, steps):
    assert in_training_order(paths(names)[::-1]) == list(zip(paths(names), steps, strict=True))


@pytest.mark.parametrize("name", ["checkpoint-{}/model.pt", "net_{}.pth.tar", "target_reach_{}.pt"])
def test_a_folder_of_one_run(tmp_path, name):
    for step in (9, 10):
        path = tmp_path / name.format(step)
        path.parent.mkdir(exist_ok=True)
        path.touch()
    assert [each.step for each in checkpoints_in(tmp_path)[0]] == [9, 10]


def test_the_unnumbered_policy_of_a_series_is_its_last(tmp_path):
    for path in paths("policy_9 policy_10 policy"):
        (tmp_path / path).touch()
    assert [each.step for each in checkpoints_in(tmp_path)[0]] == [9, 10, None]


def test_a_resumed_run_that_keeps_counting():
    found = in_training_order(paths("a/net_100 a/net_90 b/net_200 b/net_1000"))
    assert [each.step for each in found] == [90, 100, 200, 1000]


@pytest.mark.parametrize(
    "names",
    [
        "a/net_100 a/net_200 b/net_50",
        "PPO_1/net_100 PPO_2/net_50",
        "net_v10 net_v9",
        "net_lr_1e-3 net_lr_1e-7",
        "net_1mil net_500k",
        "net_2h net_30min",
        "pretrain_900 tune_100",
        "net_1000_90 net_2000_20",
        "net_100 net_200 initial",
        "net_reward_100 net_reward_20",
    ],
)
def test_an_order_in_doubt_is_a_question(names):
    with pytest.raises(OrderError):
        in_training_order(paths(names))
