"""A policy is held against its environment's spaces before the first step."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from hookedmesa import ActionHead, InputError, evaluate, rollout
from hookedmesa.policy.info import PolicyInfo
from tests.helpers import random_policy
from tests.networks import Walk


def strong(head, **options):
    policy = random_policy((3, 8, 1), head=head, **options)
    policy.net[2].weight.data *= 40
    return policy


def torques(policy):
    return rollout(policy, range(8), env="Pendulum-v1").actions


def test_a_clip_without_bounds_takes_the_environments():
    policy = strong("clip")
    assert torques(policy).abs().max() == 2
    assert not policy.head.has_bounds
    assert torques(strong("clip", action_scale=0.5)).abs().max() == 0.5
    assert torques(strong(ActionHead("clip", unit_clip=True))).abs().max() == 2


def test_a_tanh_of_unknown_scale_is_refused_and_a_chosen_one_is_pointed_out():
    with pytest.raises(InputError, match="action_bounds"):
        torques(strong(ActionHead("tanh")))
    assert "environment's range" in " ".join(
        evaluate(strong("tanh"), env="Pendulum-v1", seeds=1).run.notes
    )
    assert not evaluate(strong("tanh", action_scale=2), env="Pendulum-v1", seeds=1).run.notes


@pytest.mark.parametrize(
    ("recorded", "hint"),
    [
        ({"action_space": spaces.Box(-1, 1, (1,))}, "RescaleAction"),
        ({"observation_space": spaces.Box(-np.inf, np.inf, (3,))}, "NormalizeObservation"),
    ],
)
def test_what_a_file_records_must_be_the_environments(recorded, hint):
    with pytest.raises(InputError, match=hint):
        torques(strong("identity", info=PolicyInfo(**recorded)))


class Counting(Walk):
    """It shows 5, 6 and 7 in turn, and pays the action."""

    def __init__(self):
        self.observation_space = spaces.Discrete(3, start=5)
        self.action_space = spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        self.shown = 5
        return self.shown, {}

    def step(self, action):
        self.shown += 1
        return min(self.shown, 7), float(action), self.shown == 8, False, {}


def test_discrete_spaces_that_do_not_start_at_zero():
    policy = random_policy((3, 3), head="argmax", obs_categories=[3])
    policy.net[0].weight.data = 9 * torch.eye(3)
    assert rollout(policy, [0], env=Counting).rewards.tolist() == [[-1, 0, 1]]
    assert policy(torch.arange(3)).tolist() == [0, 1, 2]


class Locked(Walk):
    def __init__(self):
        super().__init__(discrete=True)

    def action_masks(self):
        return np.arange(3) == self.steps_left % 3

    def step(self, action):
        assert self.action_masks()[action]
        return super().step(action)


@pytest.mark.parametrize("sample", [False, True])
def test_masks_are_kept_to_or_asked_for(sample):
    policy = random_policy((4, 8, 3), head=ActionHead("argmax", masked=True))
    assert len(rollout(policy, range(8), env=Locked, sample=sample).actions.unique()) == 3
    with pytest.raises(InputError, match="action_masks"):
        rollout(policy, [0], env=lambda: Walk(discrete=True))


@pytest.mark.parametrize("head", ["argmax:3,2", ActionHead("argmax", sizes=(3, 2))])
def test_the_sizes_of_a_head_may_be_in_its_name_or_a_tuple(head):
    assert random_policy((4, 8, 5), head=head).head.sizes == [3, 2]
