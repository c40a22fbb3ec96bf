"""Calls that share a name with TransformerLens's do what they do there."""

import pytest
import torch

from hookedmesa import InputError
from tests.helpers import normal, random_policy

OBS = normal(4, 6)


@pytest.mark.parametrize(
    ("remove", "left"),
    [
        (lambda policy: policy.reset_hooks(True), "P"),
        (lambda policy: policy.reset_hooks(False, "fwd"), "PB"),
        (lambda policy: policy.reset_hooks(direction="bwd"), "FP"),
        (lambda policy: policy.reset_hooks(including_permanent=True), ""),
        (lambda policy: policy.hook_dict["net.1"].remove_hooks(), "PB"),
        (lambda policy: policy.hook_dict["net.1"].remove_hooks("both", True), ""),
    ],
)
def test_removing_hooks(remove, left):
    policy, fired = random_policy(), []
    policy.add_hook("net.1", lambda value, hook: fired.append("F"))
    policy.add_perma_hook("net.1", lambda value, hook: fired.append("P"))
    policy.add_hook("net.1", lambda value, hook: fired.append("B"), "bwd")
    remove(policy)
    policy(OBS).sum().backward()
    assert "".join(fired) == left


def test_contexts_and_hooks_that_stay():
    policy = random_policy()

    def count(value, hook):
        hook.ctx["calls"] = hook.ctx.get("calls", 0) + 1

    policy.run_with_hooks(OBS, [("net.3", count)], reset_hooks_end=False)
    policy(OBS)
    assert policy.hook_dict["net.3"].ctx == {"calls": 2}
    policy.reset_hooks()
    policy(OBS)
    assert policy.hook_dict["net.3"].ctx == {}


def test_a_cache_changes_in_place():
    _, cache = random_policy().run_with_cache(OBS[:1], ["net.1", "action"])
    assert cache.remove_batch_dim().remove_batch_dim() is cache
    assert cache[("net.1",)].shape == (16,)
    cache.to("meta")
    assert cache["action"].is_meta


def test_a_hook_knows_its_layer():
    policy = random_policy()
    assert [policy.hook_dict[f"net.{i}"].layer() for i in range(5)] == [0, 0, 1, 1, 2]
    with pytest.raises(ValueError, match="no layer"):
        policy.hook_dict["action"].layer()


def test_backward_hooks_on_a_discrete_policy_point_to_metric():
    policy, seen = random_policy(head="argmax"), []
    with policy.hooks(bwd_hooks=[("net.1", lambda grad, hook: seen.append(grad))]):
        with pytest.raises(InputError, match="metric"):
            policy(OBS)
        policy.step(OBS, None).distribution.log_prob(torch.zeros(4)).sum().backward()
    assert seen[0].any()
