"""Interventions, and the sweep's shortcuts against the plain passes that they stand for."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from hookedmesa import (
    Add,
    Arm,
    Basis,
    Constant,
    HookedMesaPolicy,
    InputError,
    Intervened,
    Intervention,
    Live,
    Replace,
    ReplaceSubspace,
    Replay,
    Resample,
    ShadowField,
    Trial,
    rollout,
    sweep,
)
from hookedmesa.envs.resolve import resolve_environment
from hookedmesa.episodes import replays
from hookedmesa.interventions.donors import OwnEpisodes
from tests.helpers import normal, random_policy

SEEDS = list(range(10000, 10005))


@pytest.fixture(params=["field", "cartpole"])
def setting(request):
    """In float64, so that rounding cannot move the end of an episode; in chunks that cut cells."""
    if request.param == "field":
        env = ShadowField()
        sides = [
            HookedMesaPolicy.from_pretrained(n)
            for n in ("small-reward", "small-signature-terminal")
        ]
    else:
        env = resolve_environment("CartPole-v1")
        sides = [
            random_policy((4, 64, 64, 2), nn.ReLU, seed, obs_std=[0.01] * 4, head="argmax")
            for seed in (0, 1)
        ]
    env.max_rows = 7
    return sides[0].double(), sides[1].double(), env


def assert_same(fast, recipient, env, *interventions):
    # A hook that does nothing keeps the rollout from taking any shortcut.
    idle = [("input.obs", lambda value, hook: None)]
    plain = rollout(recipient, SEEDS, env=env, fwd_hooks=idle, interventions=interventions).readouts
    for name, values in plain.items():
        np.testing.assert_allclose(fast[name], values, atol=1e-6, err_msg=name)


def assert_sweep_is_plain(recipient, env, arms):
    runs = sweep(recipient, arms, Trial.of(env=env, seeds=SEEDS))
    for arm, readouts in zip(arms, runs, strict=True):
        assert_same(readouts, recipient, env, *arm)


@pytest.mark.parametrize("edit", [Replace(), Replace([0, 3])], ids=["open loop", "closed loop"])
def test_a_donors_own_episodes_equal_a_replay_of_them(setting, edit, monkeypatch):
    recipient, donor, env = setting
    monkeypatch.setattr(replays, "BLOCK_BYTES", 2**13)
    sites, own = donor.hidden_layers[::-1], OwnEpisodes(donor)
    arms = [[Intervention(site, edit, own)] for site in sites]
    cells = sweep(recipient, arms, Trial.of(env=env, seeds=SEEDS))
    assert_same(own.readouts, donor, env)
    replay = Replay(rollout(donor, SEEDS[::-1], env=env, names_filter=sites))
    for site, readouts in zip(sites, cells, strict=True):
        assert_same(readouts, recipient, env, Intervention(site, edit, replay))


def test_a_pair_of_whole_layers_equals_the_deeper_one(setting):
    recipient, donor, env = setting
    replay = Replay(rollout(donor, SEEDS, env=env, names_filter=donor.hidden_layers))
    both = [Intervention(site, donor=replay) for site in donor.hidden_layers]
    assert_same(
        rollout(recipient, SEEDS, env=env, interventions=both[1:]).readouts, recipient, env, *both
    )


def test_whole_sites_from_a_live_donor_equal_plain_passes(setting):
    recipient, donor, env = setting
    sometimes = lambda step: (step.seeds + step.number) % 3 == 0  # noqa: E731
    arms = [
        [Intervention(site, donor=Live(donor), when=when)]
        for site in ("action", "net.3", "net.0", "net.1")
        for when in (None, sometimes)
    ]
    assert_sweep_is_plain(recipient, env, [[], *arms, arms[1], arms[1], [Intervention("net.1")]])


def test_edits_equal_plain_passes(setting):
    recipient, donor, env = setting
    edits = [Replace([1, 5]), ReplaceSubspace(Basis.random(64, 9)), Add(normal(64))]
    sources = (Live(donor), Resample(normal(50, 64)), Constant(0.5))
    arms = [[Intervention("net.1", edit, source)] for source in sources for edit in edits]
    assert_sweep_is_plain(recipient, env, [*arms, arms[2] + arms[0], arms[0] + arms[2]])


def test_a_self_patch_changes_nothing(small):
    own = rollout(small, SEEDS, names_filter="net.1")
    for donor in (Replay(own), Live(small)):
        assert rollout(
            small, SEEDS, interventions=[Intervention("net.1", donor=donor)]
        ).actions.equal(own.actions)


def test_a_users_own_edit_and_donor(small):
    eastward = Intervention(
        "action", lambda value, donated: donated, lambda site, step: torch.tensor([1.0, 0])
    )
    assert rollout(small, SEEDS, interventions=[eastward]).actions[:, 0].tolist() == [[1, 0]] * 5


def test_replay_refuses_seeds_that_it_has_not_recorded(small):
    replay = Replay(rollout(small, SEEDS, names_filter="net.1"))
    with pytest.raises(InputError, match="cover every seed"):
        rollout(small, [1], interventions=[Intervention("net.1", donor=replay)])


@given(width=st.integers(1, 12), data=st.data())
def test_a_subspace_edit_swaps_that_subspace_alone_when_rows_equal_width(width, data):
    rank = data.draw(st.integers(0, width))
    full, value, donated = (
        Basis.random(width, width),
        normal(width, width),
        normal(width, width, seed=1),
    )
    edited = ReplaceSubspace(full.columns(range(rank)))(value, donated)
    inside, outside = full.directions[:, :rank], full.directions[:, rank:]
    torch.testing.assert_close(edited @ inside, donated @ inside)
    torch.testing.assert_close(edited @ outside, value @ outside)


PENDULUM = {"env": "Pendulum-v1", "max_steps": 4}


def test_hooks_and_interventions_from_an_iterator_act_in_every_arm():
    first, second = (random_policy((3, 4, 1), seed=seed, head="clip") for seed in (0, 1))
    trial, still = (
        Trial.of(seeds=1, **PENDULUM),
        Intervened(first, map(Intervention, ["action"]), ""),
    )
    hooks = zip(["action"], [lambda action, hook: 0 * action], strict=True)
    arms = sweep(first, [Arm(), Arm(second)], trial, fwd_hooks=hooks)
    arms += [sweep(still, [[]], trial)[0] for _ in range(2)]
    assert len({arm["return"].item() for arm in arms}) == 1


@pytest.mark.parametrize("edit", [Add(torch.tensor([0.9])), lambda action, _: 0 * action + 0.9])
def test_a_fraction_is_not_dropped_from_a_discrete_action(edit):
    with pytest.raises(InputError, match="whole numbers"):
        rollout(lambda obs: 0, 1, env="CartPole-v1", interventions=[Intervention("action", edit)])


def test_a_mask_of_units_is_not_read_as_units_0_and_1():
    with pytest.raises(InputError, match="not a mask"):
        Replace(torch.arange(4) > 2)


def test_a_replay_does_not_take_one_branch_for_another():
    policy = random_policy((3, 4, 1), head="clip")
    twice = rollout(policy, [0, 0], **PENDULUM)
    Replay(twice)
    moments = [twice.moment(0, 1), twice.moment(0, 3)]
    with pytest.raises(InputError, match="several episodes of one seed"):
        Replay(rollout(policy, moments, interventions=[Intervention("action")], **PENDULUM))
