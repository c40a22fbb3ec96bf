"""Interventions, and the fast sweeps against the plain hooks that they stand for."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from hookedmesa import (
    Add,
    Basis,
    Constant,
    HookedMesaPolicy,
    InputError,
    Intervention,
    Live,
    Replace,
    ReplaceSubspace,
    Replay,
    Resample,
    ShadowField,
    rollout,
)
from hookedmesa.envs.resolve import resolve_environment
from hookedmesa.interventions.edit_sweep import sweep_edits
from hookedmesa.interventions.live_sweep import sweep_live
from hookedmesa.interventions.replay_sweep import sweep_replay
from hookedmesa.policy.fast_policy import FastPolicy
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
    plain = rollout(recipient, SEEDS, env=env, interventions=interventions).readouts
    for name, values in plain.items():
        np.testing.assert_allclose(fast[name], values, atol=1e-6, err_msg=name)


def test_the_replay_sweep_equals_plain_hooks(setting):
    recipient, donor, env = setting
    sites = donor.hidden_layers
    roles = [(FastPolicy(donor), FastPolicy(recipient)), (FastPolicy(recipient), FastPolicy(donor))]
    _, (baseline, cells) = sweep_replay(roles, sites, env, SEEDS)
    assert_same(baseline, donor, env)
    replay = Replay(rollout(donor, SEEDS[::-1], env=env, names_filter=sites))
    for site, readouts in zip(sites, cells, strict=True):
        assert_same(readouts, recipient, env, Intervention(site, donor=replay))
    assert_same(cells[1], recipient, env, *(Intervention(site, donor=replay) for site in sites))


def test_the_live_sweep_equals_plain_hooks(setting):
    recipient, donor, env = setting
    cells = sweep_live(FastPolicy(recipient), FastPolicy(donor), donor.hidden_layers, env, SEEDS)
    for site, readouts in zip(donor.hidden_layers, cells, strict=True):
        assert_same(readouts, recipient, env, Intervention(site, donor=Live(donor)))


def test_the_edit_sweep_equals_plain_hooks(setting):
    recipient, donor, env = setting
    edits = [Replace([1, 5]), ReplaceSubspace(Basis.random(64, 9)), Add(normal(64))]
    for source in (Live(donor), Resample(normal(50, 64)), Constant(0.5)):
        for edit, readouts in zip(
            edits, sweep_edits(recipient, "net.1", edits, source, env, SEEDS), strict=True
        ):
            assert_same(readouts, recipient, env, Intervention("net.1", edit, source))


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
