"""States that policies pass through, and their activations there."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor

from hookedmesa.envs.record import Episodes
from hookedmesa.episodes.runner import Move
from hookedmesa.episodes.sweep import sweep
from hookedmesa.episodes.trial import Trial
from hookedmesa.episodes.watchers import StepSample
from hookedmesa.policy.heads import RULED_OUT, ActionHead, Outputs
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import ACTION
from hookedmesa.policy.step import Step
from hookedmesa.policy.trees import Rows, Tree, concatenated, count, mapped, take

MOST_STATES = 16384
# For the observations that are held while sampling, and for one site's values on the sample.
SAMPLE_BYTES = 2**28


@dataclass(frozen=True)
class States:
    """Observations, with the memory that each policy that has one had on reaching them.

    `mask` has the actions that were allowed, if all who drove keep to masks.
    """

    obs: Rows
    memories: dict[HookedMesaPolicy, Float[Tensor, "row memory"]]
    mask: Bool[Tensor, "row output"] | None = None

    @staticmethod
    def joined(parts: Sequence["States"]) -> "States":
        has_masks = all(part.mask is not None for part in parts)
        rows = [(part.obs, part.memories, part.mask if has_masks else None) for part in parts]
        return States(*concatenated(rows))

    def __len__(self) -> int:
        return count(self.obs)

    def __getitem__(self, rows: Tensor | slice) -> "States":
        return States(*take((self.obs, self.memories, self.mask), rows))

    def parts(self, policy: HookedMesaPolicy) -> Iterator["States"]:
        """Few enough rows at a time that no site of the policy is large."""
        widest = max(site.size for site in policy.sites.values())
        rows = max(1, min(2048, 2**23 // widest))
        return (self[first : first + rows] for first in range(0, len(self), rows))

    def allowed(self, policy: HookedMesaPolicy) -> Bool[Tensor, "row output"] | None:
        return self.mask.to(policy.device) if self.mask is not None and policy.head.masked else None

    def inputs(self, policy: HookedMesaPolicy) -> tuple[Rows, Tensor | None]:
        """What `policy.run` takes."""
        obs = policy.as_rows(mapped(lambda part: part.to(policy.device), self.obs))
        return obs, self.memories[policy].to(policy.device) if policy.memories() else None


def centred(head: ActionHead, output: Outputs, mask: Bool[Tensor, "row output"] | None) -> Outputs:
    """The allowed logits of each choice less their mean, since a common shift chooses nothing."""
    if head.kind != "argmax":
        return output
    possible = head.allowed(output, mask) > RULED_OUT
    sizes, output = head.sizes or [output.shape[1]], output.masked_fill(~possible, 0)
    groups = zip(output.split(sizes, 1), possible.split(sizes, 1), strict=True)
    return torch.cat([a * (g - g.sum(1, True) / a.sum(1, True).clamp(min=1)) for g, a in groups], 1)


@torch.no_grad()
def activations_at(
    policy: HookedMesaPolicy, states: States, sites: Mapping[str, Callable[[Tensor], Tensor]]
) -> dict[str, Shaped[Tensor, "row ..."]]:
    """What each site's function makes of that site's value in each state."""
    found: dict[str, list[Tensor]] = {site: [] for site in sites}

    def keep(site: str, value: Shaped[Tensor, "row ..."]) -> Shaped[Tensor, "row ..."]:
        found[site].append(sites[site](value))
        return value

    taps, stop = {site: partial(keep, site) for site in sites}, ACTION
    if not policy.memories() and all(site in policy.stops for site in sites):
        deepest = max(sites, key=lambda site: (policy.stops[site], site == ACTION))
        stop = deepest if policy.wiring.is_chain else ACTION
    fast = policy.for_episodes()
    for part in states.parts(policy):
        obs, memory = part.inputs(policy)
        fast.run(obs, taps, memory, stop=stop)
    return {site: torch.cat(found.pop(site)) for site in sites}


def activations(
    policy: HookedMesaPolicy,
    states: States,
    site: str,
    reduce: Callable[[Tensor], Tensor] = lambda values: values,
) -> Shaped[Tensor, "row ..."]:
    """A site's value in each state, after `reduce`."""
    return activations_at(policy, states, {site: reduce})[site]


def output_from(
    policy: HookedMesaPolicy, states: States, site: str, value: Shaped[Tensor, "row ..."]
) -> Outputs:
    """What the head is given in these states, if the site holds `value`."""
    # An epsilon-greedy policy's logits have no gradient, where its action values do.
    bare = policy.variant(distribution=None)
    if policy.can_stop_at(site) and not policy.memories():
        output = bare.run(value, {}, start=site).centre
    else:
        obs, memory = states.inputs(policy)
        output = bare.run(obs, {site: lambda _: value}, memory).centre
    assert output is not None
    return policy.head.allowed(output, states.allowed(policy))


@torch.enable_grad()
def slopes(policy: HookedMesaPolicy, states: States, site: str) -> Float[Tensor, "row ..."]:
    """The gradient at a site of a random mix of the outputs, since any one may be constant."""
    value = activations(policy, states, site).requires_grad_()
    if not (output := output_from(policy, states, site, value.clone())).requires_grad:
        return torch.zeros_like(value)
    mixes = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    return torch.autograd.grad(output, value, mixes, materialize_grads=True)[0]


@torch.no_grad()
def states_along(episodes: Episodes, policies: Sequence[HookedMesaPolicy]) -> States:
    """Every step that was taken, episode by episode. Each policy builds its own memory on them."""
    memories = {}
    for policy in (policy for policy in policies if policy.memories()):
        steps = [policy.first_memory(len(episodes.seeds))]
        for number in range(episodes.alive.shape[1] - 1):
            seen = States(take(episodes.observations, (slice(None), number)), {policy: steps[-1]})  # type: ignore[dict-item]
            obs, memory = seen.inputs(policy)
            sent = episodes.actions[:, number].to(policy.device)
            following = policy.memory_after(sent, obs, memory, {})
            if policy.is_told and following is not None:
                following = policy.told(following, sent, episodes.rewards[:, number])
            steps.append(following)
        memories[policy] = torch.stack(steps, dim=1).cpu()[episodes.alive]  # type: ignore[arg-type]
    return States(take(episodes.observations, episodes.alive), memories)


class _StateSample(StepSample):
    follows_critics = True

    def read(self, step: Step, move: Move) -> Tree:
        return [each.memory for each in move.followers]


def visited_states(
    drivers: Sequence[HookedMesaPolicy],
    trial: Trial,
    most: int = MOST_STATES,
    sites: Sequence[str] = (),
    followers: Sequence[HookedMesaPolicy] = (),
) -> States:
    """The states that the drivers pass through, thinned evenly to at most `most`.

    Args:
        drivers: Each runs its own episodes.
        trial: The environment and the seeds.
        most: See above.
        sites: Those whose values will be taken, so that wide ones get fewer states.
        followers: Other policies whose activations will be wanted in these states.
    """
    samples, remembering = [], [p for p in dict.fromkeys([*drivers, *followers]) if p.memories()]
    for driver in drivers:
        sample = _StateSample(SAMPLE_BYTES)
        sample.followers = remembering
        sweep(driver, [[]], trial, watchers=[sample], label="Collecting states")
        obs, mask, memories = sample.joined()[2]
        samples.append(States(obs, dict(zip(remembering, memories, strict=True)), mask))
    states = States.joined(samples)
    widest = max((drivers[0].site(site).size for site in sites), default=1)
    most = min(most, len(states), max(64, SAMPLE_BYTES // (4 * widest)))
    return states[torch.linspace(0, len(states) - 1, most, dtype=torch.float64).long()]
