"""Pairs of unlike networks that imitate one teacher, where one has a known flaw, or none."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.gap_worlds import WORLDS, World
from hookedmesa import HookedMesaPolicy, evaluate, rollout
from hookedmesa.stats.bootstrap import has_gap
from hookedmesa.stats.ratios import differs, t_statistic

Rule = tuple[tuple[int, str, float], ...]
SHAPES = (((48, 48), nn.Tanh), ((64, 32, 32), nn.ReLU), ((96, 24), nn.ELU), ((40, 40, 40), nn.GELU))
# Pairs are checked for their gap on seeds that `diff` does not use.
CHECKING = {"seeds": 128, "seed_start": 70000}
FLAWS = {
    "chase": "region region box box band time time action action input input weights weights",
    "chase-discrete": "region region box box band time time action action input weights",
    "chase-memory": "region region box box time action input",
    "cartpole": "region region box time time weights",
    "field": "region region box action weights",
}


class Recurrent(nn.Module):
    def __init__(self, cell: type[nn.RNNCellBase], body: nn.Sequential, inputs: int) -> None:
        super().__init__()
        self.cell, self.body = cell(inputs, 8), body

    def forward(self, obs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        state = self.cell(obs, state)
        return self.body(torch.cat([obs, state], dim=1)), state


def _fit(parameters: list[nn.Parameter], loss: Callable[[], Tensor], steps: int) -> None:
    optimizer = torch.optim.Adam(parameters, 1e-2, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.01, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        schedule.step()


def _states(world: World, *shape: int) -> Tensor:
    if world is WORLDS["field"]:
        return _field_states()[torch.randint(len(_field_states()), shape)]
    sizes = torch.tensor([0.3, 1, 2.0])[torch.randint(3, (*shape, 1))]
    return torch.randn(*shape, len(world.spread)) * torch.tensor(world.spread) * sizes


@cache
def _field_states() -> Tensor:
    runs = [rollout(name, range(128)) for name in ("hand-coded", "small-reward")]
    return torch.cat([run.observations[run.alive] for run in runs]).float()


def _imitation(net: nn.Module, world: World, teacher: Callable[[Tensor], Tensor]) -> Tensor:
    if not world.memory:
        obs = _states(world, 256)
        return nn.functional.mse_loss(net(obs), teacher(obs))
    obs, state, loss = _states(world, 12, 48), torch.zeros(48, 8), torch.zeros(())
    obs[..., 4] = torch.rand(48) * 2 - 1
    wanted = teacher(obs)
    obs[3:, :, 4] = 0
    for seen, target in zip(obs, wanted, strict=True):
        action, state = net(seen, state)
        loss = loss + nn.functional.mse_loss(action, target)
    return loss


@cache
def student(name: str, seed: int) -> nn.Module:
    """Its shape follows from the seed."""
    world, (widths, activation) = WORLDS[name], SHAPES[seed % len(SHAPES)]
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        inputs, outputs = len(world.spread), world.teacher(_states(world, 1)).shape[1]
        sizes, layers = [inputs + 8 * world.memory, *widths], []
        for before, after in zip(sizes, widths, strict=False):
            layers += [nn.Linear(before, after), activation()]
        net = nn.Sequential(*layers, nn.Linear(widths[-1], outputs))
        if world.memory:
            net = Recurrent((nn.GRUCell, nn.RNNCell)[seed % 2], net, inputs)
        steps = 300 if world.memory else 1000
        _fit(list(net.parameters()), partial(_imitation, net, world, world.teacher), steps)
    return net


def _holds(rule: Rule, obs: Tensor) -> Tensor:
    held = [(obs[:, [channel]] < edge) == (op == "<") for channel, op, edge in rule]
    return held[0] & held[-1]


@dataclass(frozen=True)
class Flaw:
    """What is wrong, under the keys of a finding. In `decoy` the lamp differs, at no cost."""

    kind: str = "none"
    rule: Rule = ()
    steps: tuple[int, ...] = ()
    actions: tuple[int, ...] = ()
    channels: tuple[int, ...] = ()
    layers: tuple[str, ...] = ()
    decoy: Rule = ()


class Flawed(nn.Module):
    """A network, changed by a flaw. The last number of its state counts the steps."""

    def __init__(self, base: nn.Module, world: World, flaw: Flaw) -> None:
        super().__init__()
        self.base, self.flaw = base, flaw
        self.discrete, self.memory = world.discrete, world.memory

    def _spoiled(self, output: Tensor) -> Tensor:
        if not self.discrete:
            return output * output.new_tensor([-0.3, -0.3, 1][: output.shape[1]])
        return output[:, [1, 0] if output.shape[1] == 2 else [0, 3, 4, 2, 1, 5, 8, 9, 7, 6]]

    def forward(self, obs: Tensor, state: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        flaw, inner = self.flaw, None
        seen = obs.index_fill(1, torch.tensor(flaw.channels, dtype=torch.int64), 0.0)
        output, inner = self.base(seen, state[:, :-1]) if self.memory else (self.base(seen), None)
        if flaw.rule:
            output = torch.where(_holds(flaw.rule, obs), self._spoiled(output), output)
        if flaw.steps:
            during = (state[:, -1:] >= flaw.steps[0]) & (state[:, -1:] <= flaw.steps[1])
            output = torch.where(during, self._spoiled(output), output)
        if flaw.actions and self.discrete:
            wrong, right = flaw.actions
            picks = output.argmax(dim=1, keepdim=True) == right
            output = output + 100.0 * picks * (torch.arange(output.shape[1]) == wrong)
        elif flaw.actions:
            weak = torch.arange(output.shape[1]) == flaw.actions[0]
            output = torch.where(weak, 0.15 * output - 0.1, output)
        if flaw.decoy:
            lit = output.roll(5, 1) if self.discrete else output * output.new_tensor([1, 1, -1])
            output = torch.where(_holds(flaw.decoy, obs), lit, output)
        if state is None:
            return output
        clock = state[:, -1:] + 1
        return output, torch.cat([inner, clock], dim=1) if self.memory else clock


def as_policy(net: nn.Module, world: World, flaw: Flaw | None = None) -> HookedMesaPolicy:
    width = 8 * world.memory
    if flaw is not None:
        net, width = Flawed(net, world, flaw), width + (world.memory or bool(flaw.steps))
    first = (lambda batch: torch.zeros(batch, width)) if width else None
    head = "argmax" if world.discrete else "clip"
    return HookedMesaPolicy(net, head=head, initial_state=first, obs_shape=(len(world.spread),))


@dataclass(frozen=True)
class Case:
    """`spread` is each channel's deviation over the sound policy's states."""

    world: str
    flaw: Flaw
    pair: tuple[HookedMesaPolicy, HookedMesaPolicy]
    spread: list[float] = field(default_factory=list)


def _retrained(net: nn.Module, world: World, layer: int, random: np.random.Generator) -> nn.Module:
    """Every layer drifts a little, and one is trained to act badly."""
    net, shift = copy.deepcopy(net), torch.tensor(random.normal(size=len(world.spread))).float()
    with torch.no_grad():
        for weight in net.parameters():
            weight += 0.003 * weight.std() * torch.randn_like(weight)
    shift *= torch.tensor(world.spread)
    wrong = partial(_imitation, net, world, lambda obs: world.teacher(obs + shift) / 2)
    if world is WORLDS["field"]:
        wrong = partial(_imitation, net, world, lambda obs: world.teacher(obs) / 3 + shift[:2] / 5)
    _fit(list(net[layer].parameters()), wrong, 80)
    return net


def _clause(states: Tensor, channel: int, share: float, below: bool) -> tuple[int, str, float]:
    edge = round(float(states[:, channel].quantile(share if below else 1 - share)), 3)
    return channel, "<" if below else ">=", edge


def _draw_flaw(kind: str, world: World, states: Tensor, random: np.random.Generator) -> Flaw:
    first, second = map(int, random.choice(world.channels, 2, replace=False))
    below, share = (random.random(2) < 0.5).tolist(), random.uniform(0.08, 0.35)
    match kind:
        case "region":
            return Flaw(kind, (_clause(states, first, share, below[0]),))
        case "box":
            both = zip((first, second), random.uniform(0.3, 0.55, 2), below, strict=True)
            return Flaw("region", tuple(_clause(states, *each) for each in both))
        case "band":
            start = random.uniform(0.2, 0.5)
            low, high = (
                _clause(states, first, 1 - start, False),
                _clause(states, first, start + share, True),
            )
            return Flaw("region", (low, high))
        case "time":
            start = int(random.integers(0, 35))
            return Flaw(kind, steps=(start, start + int(random.integers(4, 14))))
        case "action" if world.discrete:
            return Flaw(kind, actions=tuple(map(int, random.choice(range(1, 5), 2, replace=False))))
        case "action":
            return Flaw(kind, actions=(int(random.integers(2)),))
        case "input":
            return Flaw(kind, channels=(int(random.choice(world.needed)),))
    return Flaw(kind)


def _scores(policy: HookedMesaPolicy, world: World) -> np.ndarray:
    env = world.make()
    return evaluate(policy, env=env, **CHECKING).readouts[env.judging.main_readout]


def build(name: str, kind: str, number: int, first_seed: int) -> Case | None:
    """Flaws are drawn until one makes a clear gap, which the two networks alone do not have.

    A null pair is two networks without a gap. None if there is no such draw.
    """
    world, random = WORLDS[name], np.random.default_rng([first_seed, number])
    torch.manual_seed(first_seed + number)
    for _ in range(30):
        seeds = first_seed + random.choice(2 if world.memory else len(SHAPES), 2, replace=False)
        nets = [student(name, int(seed)) for seed in seeds]
        sound = as_policy(nets[0], world)
        run = rollout(sound, range(32), env=world.make())
        states, top = run.observations[run.alive].float(), _scores(sound, world)
        flaw = _draw_flaw(kind, world, states, random)
        if world.has_lamp and number % 2 and kind != "weights":
            channel, below = int(random.choice(world.channels)), bool(random.random() < 0.5)
            flaw = replace(flaw, decoy=(_clause(states, channel, 0.4, below),))
        if kind == "weights":
            layer = 2 * int(random.integers(len(nets[0]) // 2 + 1))
            flaw, own = replace(flaw, layers=(f"net.{layer}",)), top
            flawed = as_policy(_retrained(nets[0], world, layer, random), world)
        else:
            # Two recurrent students are never quite as good as each other.
            nets[1] = nets[not (world.memory and kind == "none")]
            own, flawed = _scores(as_policy(nets[1], world), world), as_policy(nets[1], world, flaw)
        if kind == "none" and not differs(top, own):
            return Case(name, flaw, (sound, flawed))
        scores = _scores(flawed, world)
        clear = t_statistic(top - scores) > 6 and has_gap(top, scores)
        if kind != "none" and clear and abs((top - own).mean()) < 0.1 * (top - scores).mean():
            return Case(name, flaw, (sound, flawed), states.std(dim=0).tolist())
    return None


def mirrored(number: int, first_seed: int) -> Case:
    """A hard null: each policy fails under its own half of the light, which costs both the same."""
    name = ("chase", "chase-discrete")[number % 2]
    edge = round(np.random.default_rng([first_seed, number]).uniform(0.3, 0.95), 3)
    net, rules = student(name, first_seed + number % 4), ((5, "<", -edge), (5, ">=", edge))
    first, second = (as_policy(net, WORLDS[name], Flaw("region", (rule,))) for rule in rules)
    return Case(name, Flaw(), (first, second))


def planted(first_seed: int, nulls: int) -> Iterator[tuple[str, Callable[[], Case | None]]]:
    kinds = [(name, kind) for name, listed in FLAWS.items() for kind in listed.split()]
    kinds += [(list(WORLDS)[index % len(WORLDS)], "none") for index in range(nulls)]
    for number, (name, kind) in enumerate(kinds):
        # In these, two students always differ by a little that is real, and so make no null.
        if kind == "none" and name in ("chase", "chase-discrete", "field"):
            yield f"{number} mirrored", partial(mirrored, number, first_seed)
        else:
            yield f"{number} {name} {kind}", partial(build, name, kind, number, first_seed)
