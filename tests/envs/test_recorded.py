"""Recordings, in the layouts that people save them in."""

import numpy as np
import pytest
import torch

from hookedmesa import HookedMesaPolicy, InputError, ablate, evaluate, probe, rollout
from hookedmesa.policy.info import DIVIDES_BYTES, PolicyInfo
from tests.helpers import normal, random_policy
from tests.networks import KINDS, policy_of, walk

CENTRES, LABELS = normal(30, 48).double(), normal(30, seed=1)
HOVERING = (CENTRES[:, None] + 0.1 * normal(30, 90, 48, seed=2)).numpy()
WIDE = random_policy((48, 64, 1))


def label(episodes):
    """Each episode has one, which nothing predicts."""
    return LABELS[torch.cdist(episodes.observations, CENTRES[None]).argmin(dim=-1)]


@pytest.mark.parametrize(
    "recording",
    [
        HOVERING,
        HOVERING.reshape(-1, 48),
        {"obs": HOVERING.reshape(-1, 48), "episode_starts": np.arange(30 * 90) % 90 == 0},
    ],
    ids=["episodes", "steps", "steps with starts"],
)
def test_neighbouring_steps_do_not_leak_a_label(recording):
    cells = probe(WIDE, observations=recording, targets={"label": label}).cells
    assert cells["r2_train"].min() > 0.9
    assert cells["r2_test"].max() < 0.3


@pytest.mark.parametrize("shape", [(90, 30, 48), (-1, 48)])
def test_a_vector_environments_order_is_noticed(shape):
    with pytest.raises(InputError, match="episode_starts"):
        probe(WIDE, observations=HOVERING.swapaxes(0, 1).reshape(shape))


def test_the_steps_of_a_vector_environment_of_one_row_are_not_episodes():
    steps, starts = HOVERING.reshape(-1, 1, 48), np.arange(30 * 90)[:, None] % 90 == 0
    assert "64 blocks" in evaluate(WIDE, observations=steps).run.notes[0]
    marked = evaluate(WIDE, observations={"obs": steps, "episode_starts": starts})
    assert marked.readouts["steps"].tolist() == [90] * 30


def test_a_gait_is_not_taken_for_environments_that_take_turns():
    phases = 2 * np.pi * np.arange(400)[:, None] / 20 + np.arange(48)
    assert evaluate(WIDE, observations=np.sin(phases)).readouts["steps"].sum() == 400


def test_a_file_may_hold_its_array_column_by_column():
    """A DataFrame's values are laid out so."""
    rows = np.asfortranarray(HOVERING.reshape(-1, 48))
    np.savez("columns.npz", observations=rows, lengths=[90] * 30)
    found, plain = (evaluate(WIDE, observations=each) for each in ("columns.npz", HOVERING))
    assert found.readouts["steps"].tolist() == plain.readouts["steps"].tolist()


@pytest.mark.parametrize("filler", [0, np.nan, -1])
@pytest.mark.parametrize("shape", [(30, 90, 48), (-1, 48)])
def test_padding_is_not_data(filler, shape):
    lengths = np.arange(30, 90, 2)
    padded = np.where((np.arange(90) < lengths[:, None])[..., None], HOVERING, filler)
    assert (
        evaluate(WIDE, observations=padded.reshape(shape)).readouts["steps"].sum() == lengths.sum()
    )


def test_zeros_that_may_be_states_need_the_lengths():
    policy = random_policy((4, 8, 2), obs_categories=[4])
    states = np.array([[1, 0, 2, 0, 0], [3, 0, 1, 2, 2]])[..., None]
    with pytest.raises(InputError, match="lengths"):
        evaluate(policy, observations=states)
    np.savez("states.npz", observations=states, lengths=[4, 5])
    assert evaluate(policy, observations="states.npz").readouts["steps"].tolist() == [4, 5]


def test_a_discrete_actions_number_does_not_matter_to_its_probe():
    net, recording = random_policy((3, 8, 4)).net, 3 * normal(12, 40, 3).numpy()
    renumbered = HookedMesaPolicy(net, head="argmax")
    for weights in renumbered.net[2].parameters():
        weights.data = weights.data[[2, 0, 3, 1]]
    first, second = (
        probe(policy, observations=recording).cells.query("feature == 'action'")["r2_test"]
        for policy in (HookedMesaPolicy(net, head="argmax"), renumbered)
    )
    np.testing.assert_allclose(first, second, atol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_any_policy_agrees_with_its_own_recording(kind):
    episodes = rollout(policy_of(kind), range(8), env=walk(kind))
    found = evaluate(policy_of(kind), observations=episodes).readouts
    assert found["action_agreement"] == pytest.approx(1, abs=1e-4)
    assert found["steps"].tolist() == episodes.readouts["steps"].tolist()
    assert ablate(policy_of(kind), observations=episodes).cells["effect"].min() < -0.01


def test_memory_needs_to_know_where_episodes_begin():
    with pytest.raises(InputError, match="where episodes begin"):
        evaluate(policy_of("gru"), observations=normal(100, 4).numpy())


def test_recorded_bytes_are_divided_for_a_policy_whose_framework_divides_them():
    recording = np.random.default_rng(0).integers(256, size=(9, 20, 3), dtype=np.uint8)
    plain = random_policy((3, 8, 4), head="argmax")
    info = PolicyInfo(training={DIVIDES_BYTES: True})
    dividing = HookedMesaPolicy(plain.net, head="argmax", info=info)
    found = rollout(dividing, range(9), observations=recording).actions
    assert torch.equal(found, rollout(plain, range(9), observations=recording / 255).actions)
    assert evaluate(dividing, observations=recording).readouts["action_agreement"].min() == 1
