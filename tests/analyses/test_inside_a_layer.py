import copy

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from hookedmesa import (
    Basis,
    InputError,
    ShadowField,
    ablate,
    load_basis,
    probe,
    relabel,
    rollout,
    save_basis,
    steer,
    subspace,
    world_changes,
)
from tests.helpers import normal


def test_probes_equal_scikit_learns_ridge(small):
    seeds = np.arange(10000, 10020)
    episodes = rollout(small, seeds, names_filter="net.3")
    target = lambda run: run.state["goal"] - run.state["position"]  # noqa: E731
    cells = probe(
        small, targets={"way": target, "x": lambda run: run.observations[..., 0]}, seeds=20
    ).cells
    train = torch.tensor(np.isin(seeds, np.random.default_rng(0).permutation(seeds)[:16]))[:, None]
    parts = [
        [
            t[episodes.alive & rows].double().numpy()
            for t in (episodes.cache["net.3"], target(episodes))
        ]
        for rows in (train, ~train)
    ]
    # The layer is scaled to a mean variance of 1, which comes to this penalty.
    model = Ridge(alpha=parts[0][0].var(axis=0).mean()).fit(*parts[0])
    [row] = cells.query("layer == 'net.3' and feature == 'way'").itertuples()
    assert (row.r2_train, row.r2_test) == pytest.approx(
        [model.score(*part) for part in parts], abs=1e-5
    )
    assert row.r2_test_low < row.r2_test < row.r2_test_high
    assert row.r2_untrained != row.r2_test


def test_a_target_that_only_names_the_episode_is_flagged(small):
    cells = probe(small, targets={"noise": lambda run: normal(len(run.seeds))}, seeds=12).cells
    assert cells["overfit"].iloc[-1]
    assert cells["r2_test"].iloc[-1] < 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seeds": 3}, "too few"),
        ({"targets": {"one": lambda run: torch.ones(run.alive.shape)}}, "constant"),
        ({"targets": {"odd": lambda run: torch.ones(3, 3)}}, "shape"),
    ],
)
def test_probes_refuse(small, options, message):
    with pytest.raises(InputError, match=message):
        probe(small, **{"seeds": 8} | options)


@pytest.mark.slow
def test_full_rank_is_the_whole_layer_and_rank_zero_nothing(planted_pair):
    result = subspace(planted_pair, layer="net.3", ranks=[0, 64], seeds=8)
    whole = result.controls.query("subspace == 'whole layer'")["transfer"]
    np.testing.assert_allclose(result.cells.query("rank == 64")["transfer"], whole, atol=1e-3)
    np.testing.assert_allclose(result.cells.query("rank == 0")["transfer"], 0, atol=1e-3)


def with_two_units_changed(policy):
    """Its net.3 differs in two units only, each of which pushes one action, so in a plane."""
    policy = copy.deepcopy(policy)
    policy.net[2].weight.data[:2], policy.net[2].bias.data[:2] = 0, 0
    policy.net[4].weight.data[:, :2] = 3 * torch.eye(2)
    changed = copy.deepcopy(policy)
    changed.net[2].weight.data[:2], changed.net[2].bias.data[:2] = 0.06 * normal(2, 64), -0.6
    return policy, changed


@pytest.mark.slow
def test_a_planted_plane_is_found_at_rank_two_and_not_by_chance(small):
    first, second = with_two_units_changed(small)
    result = subspace(
        (first, relabel(second)),
        ranks=[1, 2],
        protocol="audited",
        seeds=16,
        readout="terminal_alignment",
    )
    plane = result.cells.query("rank == 2")
    assert plane["layer"].tolist() == ["net.3"] * 2
    np.testing.assert_allclose(plane[["transfer", "variance_captured"]], 1, atol=1e-3)
    assert result.cells.query("rank == 1")["variance_captured"].max() < 0.99
    assert result.controls.query("subspace == 'random'")["transfer"].abs().max() < 0.3


@pytest.mark.slow
def test_a_saved_basis_applies_to_another_pair(planted_pair):
    fitted = subspace(
        planted_pair, layer="net.3", ranks=[3], components=[2, 3], protocol="audited", seeds=8
    )
    path = fitted.save("run") / "basis-audited.safetensors"
    assert load_basis(path).rank == 3
    again = subspace(
        (planted_pair[0], relabel(planted_pair[1])),
        basis=path,
        ranks=[3],
        protocol="audited",
        seeds=8,
    )
    np.testing.assert_allclose(again.cells["transfer"], fitted.cells["transfer"][:2], atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": [65]}, "width of net.1"),
        ({"basis": Basis.random(32, 2)}, "width 32"),
        ({"ranks": [65], "layer": None}, "from 0 to 64"),
        ({"components": [0]}, "component"),
    ],
)
def test_subspace_refuses_before_it_runs(planted_pair, options, message, monkeypatch):
    monkeypatch.setattr(ShadowField, "start", lambda *_, **__: pytest.fail("An episode ran."))
    with pytest.raises(InputError, match=message):
        subspace(planted_pair, seeds=4, **{"layer": "net.1"} | options)


@pytest.mark.parametrize("method", ["zero", "mean", "resample"])
def test_a_planted_unit_ranks_first(small, method):
    # Unit 7 is given the whole of the x action; the others keep the y action between them.
    hidden = rollout(small, range(16), names_filter=["net.1", "net.4"])
    inputs, wanted = hidden.cache["net.1"][hidden.alive], hidden.cache["net.4"][hidden.alive][:, 0]
    fit = Ridge().fit(inputs, wanted / 10)
    small.net[2].weight.data[7], small.net[2].bias.data[7] = (
        torch.tensor(fit.coef_),
        float(fit.intercept_),
    )
    small.net[4].weight.data[0], small.net[4].weight.data[:, 7] = 0, torch.tensor([10.0, 0])
    result = ablate(small, method=method, seeds=8, top=12)
    first = result.cells.iloc[0]
    assert (first["target"], first["attribution_rank"]) == ("unit 7", 1)
    assert first["effect_high"] < 0
    assert result.cells["effect"].notna().sum() == 12


def test_a_set_of_units_equals_the_directions_that_it_spans(small):
    cells = ablate(small, units=[[3, 9]], directions=[torch.eye(64)[:, [3, 9]]], seeds=6).cells
    assert set(cells["target"]) == {"units 3+9", "direction"}
    assert cells["effect"][0] == pytest.approx(cells["effect"][1], abs=1e-4)


def test_steering_along_the_mean_difference_has_a_dose_response(planted_pair):
    cells = steer(
        planted_pair[0],
        "mean-difference",
        against=relabel(planted_pair[1]),
        strengths=[0, 0.3, 1],
        readout="old_basin_pref",
        seeds=12,
    ).cells
    nothing, some, more = cells.query("not is_random")["effect"]
    assert nothing == pytest.approx(0, abs=1e-3)
    assert 0 < some < more
    assert cells.query("is_random")["effect"].abs().max() < more / 2


def test_directions_from_files(small):
    np.save("vector.npy", 5 * normal(64).numpy())
    save_basis(
        Basis.spanning(torch.stack([normal(64), normal(64, seed=1)], 1)), "basis.safetensors"
    )
    effects = [
        steer(small, name, strengths=[1], seeds=4).cells["effect"][0]
        for name in ("vector.npy", "basis.safetensors:1")
    ]
    assert effects[0] == pytest.approx(effects[1], abs=1e-4)
    with pytest.raises(InputError, match="Pick one"):
        steer(small, "basis.safetensors", seeds=4)


@pytest.mark.slow
def test_world_changes_tell_a_policy_that_ignores_its_position(small):
    blind = copy.deepcopy(small)
    blind.net[0].weight.data[:, :2] = 0
    result = world_changes([small, blind], seeds=16)
    moved = result.cells["end_shift"].gt(0).to_numpy().reshape(2, 5).tolist()
    assert moved == [[False, False, True, True, True], [False, False, False, True, True]]
    assert world_changes([small, "small-reward"], seeds=16).hypothesis.weaker == "small-reward"


def test_world_changes_are_not_held_against_a_field_that_already_changes(small):
    with pytest.raises(InputError, match="leave out 'goal'"):
        world_changes(small, env=ShadowField(change="goal"), seeds=4)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_resamples_in_which_a_target_never_moves_are_left_out_of_its_interval(small):
    cells = probe(small, targets={"seed": lambda run: run.seeds}, seeds=8).cells
    assert cells["r2_test_low"].tolist() == pytest.approx(cells["r2_test_high"].tolist())
