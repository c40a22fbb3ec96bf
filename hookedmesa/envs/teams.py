"""A PettingZoo parallel environment as one Gymnasium task, and its policies as one agent."""

import copy
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import Space, spaces
from jaxtyping import Float, Shaped
from torch import Tensor, nn

from hookedmesa.envs.protocol import Group, misfit
from hookedmesa.envs.spaces import ARRAY_SPACES, category_counts, fitted_to_spaces
from hookedmesa.errors import InputError
from hookedmesa.policy.actor import refuse_told
from hookedmesa.policy.controllers import Actions, Controller, Episodic
from hookedmesa.policy.distributions import Categorical, Gaussian
from hookedmesa.policy.encoder import DictEncoder, ObservationEncoder
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.info import PolicyInfo
from hookedmesa.policy.step import Step

Member = HookedMesaPolicy | Controller
# Each agent's observations and actions.
Seats = Mapping[str, tuple[Space[Any], Space[Any]]]


def _by_name(agents: Mapping[Any, Any]) -> dict[str, Any]:
    """An environment and a team both take this order, so that neither need know the other's."""
    named = {re.sub(r"\W", "_", str(agent)): own for agent, own in agents.items()}
    if len(named) < max(len(agents), 1):
        raise InputError(f"A team needs agents with names of their own, not {list(agents)}.")
    return dict(sorted(named.items()))


def _spans(each: list[Space[Any]]) -> list[range]:
    sizes = [math.prod(space.shape or ()) for space in each]
    return [range(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def _joined(each: list[Any]) -> Space[Any]:
    if all(isinstance(space, spaces.Box) for space in each):
        low, high = (np.hstack([getattr(s, end).ravel() for s in each]) for end in ("low", "high"))
        return spaces.Box(low, high, dtype=low.dtype.type)
    if not all(map(category_counts, each)):
        raise InputError(f"A team's actions must all be continuous or all be discrete: {each}.")
    counts = np.hstack([category_counts(space) or [] for space in each])
    return spaces.MultiDiscrete(counts, start=np.hstack([np.ravel(s.start) for s in each]))


class TeamEnv(gymnasium.Env[Any, Any]):
    """It observes a dict by agent, takes all their actions end to end, and pays their sum."""

    def __init__(self, parallel: Any) -> None:
        if hasattr(parallel, "agent_iter"):
            raise InputError("These agents take turns. Use PettingZoo's parallel_env instead.")
        self.parallel = parallel
        self._ids = _by_name({id_: id_ for id_ in parallel.possible_agents})
        self.name = parallel.metadata.get("name", type(parallel).__name__)
        self.seats: Seats = {
            name: (parallel.observation_space(id_), parallel.action_space(id_))
            for name, id_ in self._ids.items()
        }
        seen, done = map(list, zip(*self.seats.values(), strict=True))
        if odd := [space for space in seen if not isinstance(space, ARRAY_SPACES)]:
            raise InputError(f"Each agent must observe one array, and not {odd[0]}.")
        self.observation_space = spaces.Dict(list(zip(self._ids, seen, strict=True)))
        self.action_space = _joined(done)
        both = zip(self._ids, _spans(seen), _spans(done), strict=True)
        self.groups = {name: Group(tuple(own), tuple(acts)) for name, own, acts in both}

    def _seen(self, obs: Mapping[Any, Any]) -> dict[str, Any]:
        """An agent that is not there sees what it saw last, or zeros."""
        self._last |= {name: obs[id_] for name, id_ in self._ids.items() if id_ in obs}
        return dict(self._last)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._last = {n: np.zeros(s.shape or (), s.dtype) for n, (s, _) in self.seats.items()}
        return self._seen(self.parallel.reset(seed=seed, options=options)[0]), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        sent = {}
        for name, (_, space) in self.seats.items():
            own = action[list(self.groups[name].actions)].astype(space.dtype).reshape(space.shape)
            if self._ids[name] in self.parallel.agents:
                sent[self._ids[name]] = own if own.ndim else own.item()
        obs, rewards, _, late, infos = self.parallel.step(sent)
        info = {
            name: {**infos.get(id_, {}), "reward": float(rewards.get(id_, 0))}
            for name, id_ in self._ids.items()
        }
        is_over, is_late = not self.parallel.agents, any(late.values())
        paid = float(sum(rewards.values()))
        return self._seen(obs), paid, is_over and not is_late, is_over and is_late, info

    def close(self) -> None:
        self.parallel.close()


class Members(nn.ModuleDict):
    """Each agent's network, on its own observation."""

    def forward(self, obs: dict[str, Tensor]) -> Float[Tensor, "row output"]:
        return torch.cat([net(obs[name]) for name, net in self.items()], dim=1)


def _one_network(members: Mapping[str, Any], info: PolicyInfo) -> HookedMesaPolicy | None:
    """If all are plain networks whose heads are of one kind."""
    each, kinds = list(members.values()), set()
    for own in each:
        if not isinstance(own, HookedMesaPolicy) or own.has_memory or not own.wiring.is_chain:
            return None
        if not isinstance(own.encoder, ObservationEncoder) or own.head.masked or own.has_hooks:
            return None
        flags = own.head.has_bounds, own.head.unit_clip, own.head.env_bounds
        kinds.add((own.head.kind, *flags, own.info.head_unstated))
    if len(kinds) > 1:
        return None
    settings = each[0].head.settings()
    if settings["kind"] == "argmax":
        settings["sizes"] = [size for own in each for size in own.head.sizes or [own.outputs]]
    for end in ("low", "high") if each[0].head.has_bounds else ():
        settings[end] = torch.cat([getattr(o.head, end).expand(o.outputs) for o in each]).tolist()
    spreads: list[Any] = [getattr(own.distribution, "log_std", None) for own in each]
    noise: Any = "default" if all(type(own.distribution) is Categorical for own in each) else None
    if all(spread is not None for spread in spreads):
        both = zip(spreads, each, strict=True)
        noise = Gaussian(torch.cat([spread.expand(own.outputs) for spread, own in both]))
    # Copies, so that a shared policy has sites for each agent.
    copies = {name: copy.deepcopy(own) for name, own in members.items()}
    return HookedMesaPolicy(
        Members({name: own.net for name, own in copies.items()}),
        head=ActionHead(**settings),
        encoder=DictEncoder({name: own.encoder for name, own in copies.items()}),
        distribution=noise,
        info=replace(info, head_unstated=each[0].info.head_unstated),
    )


class _Acting(Controller):
    """A network, among members that cannot be joined with it."""

    def __init__(self, policy: HookedMesaPolicy) -> None:
        if policy.head.masked:
            raise InputError(f"{policy.info.name} needs action masks, and a team is given none.")
        self.policy, self.info, self.has_memory = policy, policy.info, policy.has_memory

    def act(self, step: Step, batch: Episodic) -> Actions:
        if not batch.kept:
            refuse_told(self.policy, "a member of a team is not")
            seat = batch.observation_space, batch.action_space
            try:
                batch.kept[-1] = fitted_to_spaces(self.policy, *seat).for_episodes()
            except InputError as error:
                raise misfit(self.policy, "its place in the team", str(error)) from None
        policy, places = batch.kept[-1], step.places.tolist()
        memory = policy.first_memory(len(places))
        for row, place in enumerate(places if memory is not None else ()):
            memory[row] = batch.kept.get(place, memory[row])
        decision = policy.run(policy.encoder.as_rows(step.obs), {}, memory)
        batch.kept |= dict(zip(places, () if memory is None else decision.memory, strict=False))
        return decision.result  # type: ignore[no-any-return]


class Team(Controller):
    """Each member has its own state and random stream. `seats` come from the environment."""

    def __init__(self, members: Mapping[str, Member], info: PolicyInfo) -> None:
        self.members = {
            name: own if isinstance(own, Controller) else _Acting(own)
            for name, own in members.items()
        }
        self.info, self.seats = info, dict[str, tuple[Space[Any], Space[Any]]]()
        self.has_memory = any(own.has_memory for own in self.members.values())
        self.can_sample = all(own.can_sample for own in self.members.values())

    def _each(self, step: Step, batch: Episodic) -> Iterator[tuple[Controller, Step, Episodic]]:
        if not self.seats:
            raise InputError(f"{self.info.name} is a team, and needs a PettingZoo environment.")
        assert isinstance(step.obs, dict)
        for number, (name, member) in enumerate(self.members.items(), 1):
            own = Episodic(*self.seats[name], batch.sample, errors=batch.errors)
            seeds = (step.seeds + number * 0x9E3779B9) % 2**32
            seen = step._replace(obs=step.obs[name], seeds=seeds)
            yield member, seen, batch.kept.setdefault(number, own)

    def act(self, step: Step, batch: Episodic) -> Actions:
        actions = [member.act(*own) for member, *own in self._each(step, batch)]  # type: ignore[arg-type]
        return torch.cat([each.reshape(len(each), -1) for each in actions], dim=1)

    def tell(
        self,
        step: Step,
        sent: Shaped[Tensor, "row ..."],
        reward: Float[Tensor, " row"],
        batch: Episodic,
    ) -> None:
        spans = _spans([actions for _, actions in self.seats.values()])
        for (member, seen, own), span in zip(self._each(step, batch), spans, strict=True):
            member.tell(seen, sent[:, span], reward, own)

    def finish(self, batch: Episodic) -> None:
        for member, own in zip(self.members.values(), batch.kept.values(), strict=False):
            member.finish(own)


def team_of(members: Mapping[Any, Member], info: PolicyInfo | None = None) -> Member:
    """One network with every member's sites, if they can be joined."""
    named = _by_name(members)
    notes = tuple(f"{name}: {note}" for name, own in named.items() for note in own.info.notes)
    info = info or PolicyInfo("team", "team", notes=notes)
    return _one_network(named, info) or Team(named, info)


def seated(agent: Any, seats: Seats) -> Any:
    """The agent as it acts among these seats. One that is for a single seat takes them all."""
    encoder = getattr(agent, "encoder", None)
    if not isinstance(agent, Team) and not isinstance(encoder, DictEncoder):
        info = replace(agent.info, observation_space=None, action_space=None)
        agent = team_of(dict.fromkeys(seats, agent), info)
    members = agent.members if isinstance(agent, Team) else agent.net
    if isinstance(members, dict | Members) and list(members) != list(seats):
        has, needs = ", ".join(members), ", ".join(seats)
        raise InputError(f"{agent.info.name} has policies for {has}, and the agents are {needs}.")
    if isinstance(agent, Team) and agent.seats != seats:
        agent = copy.copy(agent)
        agent.seats = dict(seats)
    return agent
