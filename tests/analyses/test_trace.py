"""`trace` finds circuits that were planted, and says so where there is none to find."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.planted_circuits import CHANNELS, FAMILIES, Follow, Recall, feedforward, recurrent
from benchmarks.tracing import by_weights
from hookedmesa import HookedMesaPolicy, InputError, Intervention, Live, Replace, rollout
from hookedmesa.analyses.trace.run import trace
from tests.helpers import cli
from tests.networks import KINDS, policy_of, walk

FOLLOW = partial(Follow, np.eye(CHANNELS)[2])


def traced(case, **options):
    options = {"method": case.method, "env": case.env, "seeds": 24} | options
    return trace(case.policy, [case.channel], **options)


def linear(weight, bias=0.0):
    layer = nn.Linear(*np.shape(weight)[::-1])
    layer.weight.data = torch.tensor(np.array(weight)).float()
    layer.bias.data = torch.zeros(len(weight)) + torch.tensor(bias)
    return layer


def copying(writes, head="identity", activation=None):
    """Each unit holds channel 2, and `writes` has its weights to the two outputs."""
    writes = np.array(writes, float).T
    reads = linear(np.eye(CHANNELS)[[2] * writes.shape[1]], 0.0 if activation else 10.0)
    last = linear(writes, 0.0 if activation else (-10 * writes.sum(axis=1)).tolist())
    return HookedMesaPolicy(nn.Sequential(reads, activation or nn.ReLU(), last), head=head)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_planted_units_are_found(family):
    case = feedforward(0, **FAMILIES[family])
    result = traced(case)
    assert result.circuit == case.circuit
    assert result.restored > 0.9 and result.control < 0.2
    assert (by_weights(case) == case.circuit) == (family in ("plain", "together"))


@pytest.mark.slow
def test_units_that_act_together_restore_nothing_alone():
    result = traced(feedforward(0, together=True), method="zero")
    members = result.units[result.units["in_circuit"]]
    assert len(members) > 1
    assert (members[["alone", "without"]].abs() < 0.1).all(axis=None)
    assert members["attribution"].sum() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("weight", [1.0, 6.0])
def test_half_of_a_cancelling_pair_is_no_circuit_though_it_mends_the_choice(weight):
    policy = copying([(0, 0.5), (0, weight), (0, -weight), (0, 0.5)], "argmax")
    policy.net[2].bias.data[0] += 0.7
    env = partial(Follow, np.eye(CHANNELS)[2], switch=2, discrete=True)
    result = trace(policy, 2, method="zero", env=env, seeds=16)
    assert result.units["alone"][1] == 1
    assert result.circuit == {"net.1": [0, 3]}


def test_a_unit_that_overshoots_the_clean_return_is_no_circuit():
    class Push(Follow):
        def step(self, action):
            earned = float(action[0] * self.seen[2])
            obs, _, *rest = super().step(action)
            return obs, earned, *rest

    env = partial(Push, np.eye(CHANNELS)[2])
    result = trace(copying([(1.5, 0), (-0.5, 0), (0, 0)]), 2, method="zero", env=env, seeds=16)
    assert result.units["alone"][0] > 1.3 and result.circuit == {"net.1": [0, 1]}


@pytest.mark.slow
def test_many_units_behind_an_action_that_earns_nothing_are_dropped():
    policy = copying([(0, 1)] * 40 + [(0.5, 0)] * 2 + [(0, 0)] * 6)
    assert trace(policy, 2, env=FOLLOW, seeds=16).circuit == {"net.1": [40, 41]}


class Threshold(nn.Module):
    def forward(self, x):
        return (x > 0.5).float()


def test_a_unit_without_a_gradient_is_still_found():
    reads = linear(np.eye(CHANNELS)[[0, 1, 3, 2, 4]])
    net = nn.Sequential(reads, Threshold(), linear([[0, 0, 0, 1, 0], [0] * 5]))
    policy, env = HookedMesaPolicy(net, head="identity"), partial(FOLLOW, switch=2)
    result = trace(policy, 2, method="zero", layer="net.0", env=env, seeds=8)
    assert result.circuit == {"net.0": [3]}


class Branches(nn.Module):
    """Each carries half of channel 2, in one unit."""

    def __init__(self):
        super().__init__()
        self.left, self.right = (
            nn.Sequential(
                linear(np.eye(CHANNELS)[order], 10.0),
                nn.ReLU(),
                linear([0.5 * (np.array(order) == 2), [0] * 3], [-5.0, 0.0]),
            )
            for order in ([2, 0, 1], [3, 4, 2])
        )

    def forward(self, obs):
        return self.left(obs) + self.right(obs)


@pytest.mark.slow
def test_a_circuit_can_span_sites_and_one_branch_alone_has_none():
    policy = HookedMesaPolicy(Branches(), head="identity")
    result = trace(policy, 2, env=FOLLOW, seeds=16)
    assert result.circuit == {"net.left.1": [0], "net.right.1": [2]}
    assert result.smallest_sets == {"net.left.1": None, "net.right.1": None}
    alone = trace(policy, 2, layer="net.left.1", env=FOLLOW, seeds=16)
    assert alone.to_dict()["circuit"] == {} and alone.to_dict()["restored"] is None
    assert alone.cells["restored"][0] == pytest.approx(0.5, abs=0.05)
    assert "No set of units" in alone.to_dict()["sentence"]


def test_restored_is_what_plain_rollouts_give():
    case = feedforward(1)
    result, [(site, units)] = traced(case, method="zero"), case.circuit.items()
    zero = Intervention("input.obs", Replace([case.channel]))
    back = Intervention(site, Replace(units), Live(case.policy))
    clean, corrupted, restored = (
        rollout(case.policy, range(10000, 10024), env=case.env, interventions=arm)
        .readouts["return"]
        .mean()
        for arm in ([], [zero], [zero, back])
    )
    assert result.restored == pytest.approx((restored - corrupted) / (clean - corrupted), abs=1e-3)


def test_the_search_never_sees_the_scored_seeds():
    class Flipped(Follow):
        """On the scored seeds, the second action is the one that counts."""

        def reset(self, *, seed=None, options=None):
            self.flips = seed < 20000
            return super().reset(seed=seed)

        def step(self, action):
            return super().step(action[::-1] if self.flips else action)

    env = partial(Flipped, np.eye(CHANNELS)[2])
    result = trace(copying([(1, 0), (0, 1), (0, 0)]), 2, env=env, seeds=16)
    assert result.circuit == {"net.1": [0]} and abs(result.restored) < 0.01
    sentence = result.to_dict()["sentence"]
    assert "falls short" in sentence and "not singled out" in sentence


@pytest.mark.slow
@pytest.mark.parametrize(("lstm", "seed"), [(False, 18), (True, 21)])
def test_the_step_at_which_a_cue_enters_memory(lstm, seed):
    case = recurrent(seed, lstm)
    result, cue = traced(case, method="zero"), case.cue_step
    assert result.circuit == case.circuit and result.to_dict()["memory_entry"]["step"] == cue
    cells = result.cells.query("site == 'memory' and target == 'whole site' and steps != 'all'")
    # A window that opens on the last step comes too late for the first of the two answers.
    cells = cells[cells["first_step"] < cells["last_step"].max()]
    assert {cue, cue + 1} <= set(cells["first_step"])
    assert np.allclose(cells["restored"], cells["first_step"] > cue, atol=0.1)


@pytest.mark.slow
def test_no_step_is_named_where_the_cue_comes_at_any():
    class Wandering(Recall):
        def reset(self, *, seed=None, options=None):
            self.cue_step = seed % 6
            return super().reset(seed=seed)

    result = traced(recurrent(18), env=partial(Wandering, 0, 9))
    assert result.circuit and result.memory_entry is None


def test_a_direction_is_restored_beside_random_ones():
    policy = copying([(1 / 32, 0)] * 32)
    result = trace(policy, 2, directions=["component:1"], window=4, env=FOLLOW, seeds=16)
    cells = result.cells.query("target == 'component:1'").set_index("steps")
    assert list(cells.index) == ["all", "0-3", "4-7"]
    assert cells["restored"]["all"] > 0.99 and cells["control"]["all"] < 0.2
    assert cells["restored"]["0-3"] == pytest.approx(0.5, abs=0.2)


def test_an_unused_input_leaves_nothing_to_trace(tmp_path):
    result = trace(copying([(1, 0)]), 4, env=FOLLOW, seeds=8)
    found = result.to_dict()
    assert (found["circuit"], found["cells"], found["restored"]) == ({}, [], None)
    assert "no clear loss" in found["sentence"]
    assert (result.save(tmp_path / "run") / "trace.csv").exists()


@pytest.mark.slow
@pytest.mark.parametrize("discrete", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_policy_on_a_recording(kind, discrete):
    policy = policy_of(kind, width=12, discrete=discrete, seed=1)
    for name, weight in policy.net.named_parameters():
        weight.data *= "bias" not in name
    seen = rollout(policy, range(160), env=walk(kind, discrete))
    result = trace(policy, "goal" if kind == "dict" else "0-1", observations=seen, window=6)
    assert result.loss.clean == pytest.approx(1) and result.restored > 0.6
    whole = result.cells.query("target == 'whole site' and steps == 'all'")
    cutting = whole[[policy.site(site).cuts for site in whole["site"]]]
    assert len(cutting) and np.allclose(cutting["restored"], 1, atol=1e-3)


@pytest.mark.slow
def test_sampled_actions():
    case = feedforward(0, discrete=True)
    case.policy.net[-1].weight.data *= 4
    case.policy.net[-1].bias.data *= 4
    assert traced(case, sample=True, seeds=64).circuit == case.circuit


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "noise"}, "Unknown method"),
        ({"layer": "action"}, "policy's output"),
        ({"layer": "net.9"}, "net.9"),
        ({"window": 0}, "steps in a window"),
        ({"seeds": 1}, "at least 2 seeds"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        trace(copying([(1, 0)]), 2, env=FOLLOW, **options)


@pytest.mark.slow
def test_the_command(tmp_path):
    arguments = ("--corrupt", "field at +x,3", "--with", "resample", "--layer", "net.3")
    more = ("--seeds", "32", "--window", "100", "--json", "--out", tmp_path / "run")
    ran = cli("trace", "small-signature-terminal", *arguments, *more)
    assert ran.exit_code == 0, ran.stderr
    found = json.loads(ran.stdout)
    assert list(found["circuit"]) == ["net.3"] and found["restored"] > found["control"]
    assert {cell["steps"] for cell in found["cells"]} == {"all", "0-99", "100-199"}
    assert (tmp_path / "run" / "reports" / "trace.png").exists()


def test_dead_units_are_no_random_sets_to_beat():
    """Any four of the five live units would do, and so none of them is special."""
    policy = copying([(0.2, 0)] * 5 + [(0, 0)] * 27)
    policy.net[0].bias.data[5:] = -100
    result = trace(policy, [2], env=FOLLOW, seeds=8, window=1000)
    assert result.control == pytest.approx(result.restored, abs=0.01)
    assert "not singled out" in result.sentence
