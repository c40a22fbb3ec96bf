import copy

import numpy as np
import pytest
import torch
from torch import nn

from hookedmesa import (
    ActionHead,
    Basis,
    HookedMesaPolicy,
    InputError,
    Intervened,
    Intervention,
    Replace,
    ablate,
    evaluate,
)
from hookedmesa.analyses.ablate.run import random_sets
from hookedmesa.analyses.effects import Edited, Experiment
from hookedmesa.episodes.trial import prepare
from tests.helpers import cli, cli_json, normal, random_policy
from tests.networks import Walk, policy_of, walk

WORLD = {"env": walk("vector"), "seeds": 12}


def pusher(weights):
    """Every unit is always 1, and the environment pays the weights' sum at each step."""
    first, last = nn.Linear(4, len(weights)), nn.Linear(len(weights), 2, bias=False)
    first.weight.data[:], first.bias.data[:] = 0, 1
    last.weight.data = torch.stack([weights, 0 * weights])
    return HookedMesaPolicy(nn.Sequential(first, nn.ReLU(), last))


def test_a_planted_set_beats_random_sets_and_an_ordinary_one_does_not():
    weights = torch.linspace(-0.02, 0.02, 32)
    weights[[3, 9]] = 0.3
    result = ablate(pusher(weights), units=[[3, 9], [15, 16]], method="zero", **WORLD)
    planted, ordinary = result.cells.to_dict("records")
    assert (planted["target"], planted["controls"], planted["controls_as_large"]) == (
        "units 3+9",
        19,
        0,
    )
    assert planted["excess_high"] < 0
    assert ordinary["controls_as_large"] > 9
    assert "Of 19 random controls of the same size, 0 did as much" in result.describe()[0].text


def test_where_any_set_of_that_size_does_it_nothing_is_special():
    cells = ablate(pusher(torch.full([32], 0.02)), units=[range(8)], method="zero", **WORLD).cells
    assert cells["effect_high"].item() < 0
    assert cells["controls_as_large"].item() == 19
    assert cells["excess"].item() == pytest.approx(0, abs=1e-5)


def test_a_direction_is_held_against_random_subspaces():
    weights = torch.full([32], 0.02)
    cells = ablate(pusher(weights), directions=[weights], method="zero", **WORLD).cells
    assert cells["effect"].item() < 4 * cells["control_lowest"].item() < 0


def test_random_sets_are_as_large_as_the_target_and_avoid_it():
    assert random_sets([0, 1], range(4), 19) == [[2, 3]]
    assert sorted(random_sets([0, 1, 2], range(4), 19)) == [[0, 1, 3], [0, 2, 3], [1, 2, 3]]
    assert not random_sets([0, 1], range(2), 19)


@pytest.mark.parametrize("units", [[[]], [1.5], [[0, 6]]])
def test_sets_that_are_not_units_are_refused(units):
    with pytest.raises(InputError, match="unit"):
        ablate(policy_of("gru"), units=units, **WORLD)


@pytest.mark.parametrize("world", [WORLD, {"observations": normal(8, 5, 4)}])
def test_each_of_several_policies_is_ablated_as_it_is_alone(world):
    policies, options = [policy_of("gru"), policy_of("residual")], world | {"units": [[0, 1]]}
    both = ablate(policies, **options)
    alone = [ablate(policy, **options).cells["effect"].item() for policy in policies]
    assert both.cells["effect"].tolist() == alone
    assert both.cells["policy"].tolist() == ["policy (1)", "policy (2)"]
    assert len(list((both.save("run") / "reports").glob("*.png"))) == 2


def test_differences_are_paired_by_seed():
    policy = pusher(torch.tensor([0.5, 0.01]))
    weaker = Intervened(policy, [Intervention("net.1", Replace([1]))], "weaker")
    result = evaluate([policy, copy.deepcopy(policy), weaker], **WORLD)
    same, less, _ = result.differences.query("readout == 'return'").to_dict("records")
    assert (same["difference_low"], same["difference_high"]) == (0, 0)
    wanted = evaluate(weaker, **WORLD).readouts["return"] - result.each[0].readouts["return"]
    assert (less["policy"], less["against"]) == ("weaker", "policy (1)")
    assert less["difference"] == pytest.approx(wanted.mean())
    # The two means' own intervals overlap, so only pairing can show this.
    means = result.means.query("readout == 'return'")
    assert less["difference_high"] < 0 < np.min(means["mean_high"]) - np.max(means["mean_low"])


@pytest.mark.slow
def test_the_commands_take_several_policies():
    one = cli_json("eval", "small-reward", "--seeds", 3)
    assert {"cells", "readouts", "means", "seeds"} <= one.keys()
    both = cli_json("eval", "oracle", "small-reward", "--seeds", 3, "--out", "run")
    assert [cell["return"] for cell in both["cells"][3:]] == one["readouts"]["return"]
    assert {row["against"] for row in both["differences"]} == {"oracle"}
    names = ["small-reward", "small-signature-terminal"]
    shown = cli("ablate", *names, "--units", "1+2", "--controls", 2, "--seeds", 3).stdout
    assert shown.count("Random sets") == 2


def test_three_episodes_that_agree_do_not_make_an_effect_clear():
    """They fall on one side by chance one time in four."""
    trial, [policy] = prepare([pusher(torch.ones(2))], {"env": walk("vector"), "seeds": 3})
    experiment = Experiment(policy, trial)
    after = experiment.before + np.array([0.1, 1, 3])
    row = experiment.columns(Edited([], experiment.unedited | {"return": after}, after))
    assert row["effect_low"] < 0
    assert not row["is_clear"]


def test_one_direction_or_unit_needs_no_list():
    policy, world = pusher(torch.full([4], 0.1)), WORLD | {"method": "zero", "controls": 0}
    for one in (np.ones(4), Basis.spanning(np.ones(4))):
        assert ablate(policy, directions=one, **world).cells["target"].tolist() == ["direction"]
    assert len(ablate(policy, directions=np.eye(4)[:2], **world).cells) == 2
    assert ablate(policy, units=3, **world).cells["target"].tolist() == ["unit 3"]


def test_heads_and_groups_are_called_what_they_are():
    world = {"env": walk("attention"), "seeds": 4}
    head = ablate(policy_of("attention"), layer="net.block.self_attn.z", units=[0], **world)
    assert "Random sets give" in head.sentence
    leg = ablate(policy_of("attention"), channels=True, groups={"leg": {"channels": [0]}}, **world)
    assert leg.sentence.startswith("Holding the channels of leg at")


@pytest.mark.parametrize("method", ["zero", "mean"])
def test_dead_units_are_no_controls(method):
    policy = pusher(torch.full([32], 0.1))
    policy.net[0].weight.data[:4, 0], policy.net[0].bias.data[4:] = 0.1, -1
    cells = ablate(policy, units=[0], method=method, **WORLD).cells
    assert cells["controls"].item() == 3


def test_channels_that_are_always_zero_are_no_controls():
    seen = normal(8, 5, 6) * torch.tensor([1, 0, 1, 0, 0, 1])
    result = ablate(random_policy(), channels=True, units=[0], observations=seen)
    assert result.cells["controls"].item() == 2


def test_a_component_without_variance_is_refused():
    policy, world = random_policy(), {"observations": normal(8, 20, 6), "controls": 0}
    ablate(policy, layer="net.0", directions="component:6", **world)
    with pytest.raises(InputError, match="does not vary along component:7"):
        ablate(policy, layer="net.0", directions="component:7", **world)
    with pytest.raises(InputError, match=r"difference at net\.3 does not vary"):
        ablate(policy, directions="component:1", against=policy, **world)


def test_a_channel_that_moves_only_a_forbidden_action_has_no_attribution():
    class Barred(Walk):
        def action_masks(self):
            return np.array([True, True, False])

    net = nn.Linear(4, 3, bias=False)
    net.weight.data = torch.tensor([[1.0, 0, 0, 0], [0, 0, 0, 0], [0, 50, 50, 50]])
    policy = HookedMesaPolicy(nn.Sequential(net), head=ActionHead("argmax", masked=True))
    cells = ablate(policy, channels=True, top=1, env=lambda: Barred(discrete=True), seeds=4).cells
    assert cells["target"][cells["attribution"] > 0].tolist() == ["channel 0"]
