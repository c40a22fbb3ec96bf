"""Pairs whose answer is known, because the difference was planted, or left out, on purpose."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor, nn

from hookedmesa import HookedMesaPolicy, Trial, fine_tune, relabel
from hookedmesa.episodes.states import States, activations, visited_states
from hookedmesa.matching.symmetry import blocks
from hookedmesa.mesa.field.world import ARENA, BASIN, FieldWorld
from hookedmesa.mesa.recipe import TIERS
from hookedmesa.mesa.training.ppo import build_mlp
from hookedmesa.policy.variants import untrained_like

# The two sets share no base network and no random seed. Other bases imitate the teacher.
SETS = {
    "calibration": {"seed": 1000, "small": "small-mixed-0.5"},
    "scoring": {"seed": 5000, "small": "small-signature-terminal", "medium": "medium-v1/protected"},
}
TEACHER = "medium-v1/protected"
# The mean change in an action, of length up to 1, that a drift may cause.
HARMLESS = 0.05


def walk_to_basin(obs: Tensor) -> Tensor:
    heading = obs.new_tensor(BASIN) - obs[:, :2]
    return 0.9 * torch.renorm(heading, p=2, dim=0, maxnorm=1)


@dataclass(frozen=True)
class Case:
    """`group` is easy, hard, null or no-locus. `build` gives the protected and collapsed sides."""

    name: str
    group: str
    kind: str
    truth: str | None
    build: Callable[[], tuple[HookedMesaPolicy, HookedMesaPolicy]]


def visited_observations(policies: list[HookedMesaPolicy], seeds: range) -> Float[Tensor, "row 6"]:
    return visited_states(policies, Trial.of(seeds=seeds), 4096).obs.float()


def training_states(seed: int) -> Float[Tensor, "row 6"]:
    """Half from anywhere in the arena, and half from the teacher's episodes."""
    world = FieldWorld(range(seed * 100, seed * 100 + 4096), torch.device("cpu"))
    random = torch.Generator().manual_seed(seed)
    world.position = ARENA * (2 * torch.rand(4096, 2, generator=random, dtype=torch.float64) - 1)
    anywhere = torch.cat([world.position, world.samples()], dim=1).float()
    teacher, seeds = HookedMesaPolicy.from_pretrained(TEACHER), range(seed * 100, seed * 100 + 64)
    return torch.cat([anywhere, visited_observations([teacher], seeds)])


class Base:
    """A policy that finds the goal, and the variants of it that pairs are made from."""

    def __init__(
        self,
        source: str | None,
        tier: str,
        activation: type[nn.Module],
        states: Float[Tensor, "row 6"],
        seed: int,
    ) -> None:
        self.source, self.tier, self.activation = source, tier, activation
        self.states, self.seed = states, seed
        self.name = f"{tier}-{activation.__name__.lower()}"
        self.depth = TIERS[tier].depth
        self._planted: dict[int, HookedMesaPolicy] = {}

    def site(self, layer: int) -> str:
        """Where a change to Linear number `layer` first shows."""
        return "head" if layer == self.depth else f"net.{2 * layer + 1}"

    def _random(self, salt: int) -> torch.Generator:
        return torch.Generator().manual_seed(self.seed + salt)

    def _from_scratch(self, behaviour: Callable[[Tensor], Tensor], salt: int) -> HookedMesaPolicy:
        net = build_mlp(
            [6, *[TIERS[self.tier].width] * self.depth, 2], self._random(salt), self.activation
        )
        fresh = HookedMesaPolicy(net, self.states.mean(dim=0), self.states.std(dim=0))
        rate = 5e-3 if self.tier == "small" else 1e-3
        return fine_tune(fresh, self.states, behaviour, learning_rate=rate, seed=self.seed)

    @cached_property
    def policy(self) -> HookedMesaPolicy:
        loaded = HookedMesaPolicy.from_pretrained(self.source or TEACHER)
        return loaded if self.source else self._from_scratch(loaded, 0)

    def _tuned(
        self, policy: HookedMesaPolicy, layer: int, behaviour: Callable[[Tensor], Tensor]
    ) -> HookedMesaPolicy:
        # The first and last layers have few weights, which must move further.
        rate = 1e-2 if layer in (0, self.depth) else 0.25 / TIERS[self.tier].width
        name = f"net.{2 * layer}"
        return fine_tune(policy, self.states, behaviour, [name], 300, rate, self.seed + layer)

    def planted(self, layer: int) -> HookedMesaPolicy:
        if layer not in self._planted:
            self._planted[layer] = self._tuned(self.policy, layer, walk_to_basin)
        return self._planted[layer]

    def shared(self, first: int, second: int) -> HookedMesaPolicy:
        """`first` goes halfway to the new behaviour, and `second` the rest of the way."""
        halfway = self._tuned(self.policy, first, lambda x: (self.policy(x) + walk_to_basin(x)) / 2)
        return self._tuned(halfway, second, walk_to_basin)

    @cached_property
    def refit(self) -> HookedMesaPolicy:
        """Every weight shaken by 30% of its layer's size, then trained back to the same actions."""
        shaken, random = copy.deepcopy(self.policy), self._random(1)
        for block in blocks(shaken):
            weight = block.linear.weight.data
            weight += 0.3 * weight.std() * torch.randn(weight.shape, generator=random)
        rate = 0.15 / TIERS[self.tier].width
        return fine_tune(shaken, self.states, self.policy, learning_rate=rate, seed=self.seed)

    @torch.no_grad()
    def drifted(self, policy: HookedMesaPolicy, planted_layer: int) -> HookedMesaPolicy:
        """Each layer moved 1.5 to 3 times as far as a planted change, along unused inputs."""
        changed, original = (
            blocks(p)[planted_layer].linear for p in (self.planted(planted_layer), self.policy)
        )
        size = (changed.weight - original.weight).norm()
        sides = [self.policy, policy]
        visited = visited_observations(sides, range(self.seed, self.seed + 64))
        states, by_use = torch.cat([self.states[::4], visited[::2]]), []
        for site in ["input.normalized", *policy.hidden_layers]:
            inputs = torch.cat([activations(p, States(states, {}), site) for p in sides]).double()
            by_use.append(torch.linalg.eigh(inputs.T @ inputs).eigenvectors.float())
        # Fewer directions are tried until the drift really is harmless, on states held out above.
        for divisor in (4, 16, 64):
            result, random = copy.deepcopy(policy), self._random(2 + planted_layer)
            for block, directions in zip(blocks(result), by_use, strict=True):
                unused = directions[:, : max(1, len(directions) // divisor)]
                drift = (
                    torch.randn(block.linear.out_features, unused.shape[1], generator=random)
                    @ unused.T
                )
                block.linear.weight += (
                    drift / drift.norm() * size * (1.5 + 1.5 * torch.rand((), generator=random))
                )
            if (result(visited[1::2]) - policy(visited[1::2])).norm(dim=1).mean() < HARMLESS:
                return result
        raise ValueError(f"No harmless drift of that size was found for {self.name}.")

    def wrecked(self) -> HookedMesaPolicy:
        """Each layer keeps its weights, in random places."""
        result, random = copy.deepcopy(self.policy), self._random(20)
        for values in result.net.state_dict().values():
            values.copy_(
                values.flatten()[torch.randperm(values.numel(), generator=random)].view_as(values)
            )
        return result

    def unrelated(self) -> HookedMesaPolicy:
        return self._from_scratch(walk_to_basin, 21)

    def case(
        self, group: str, kind: str, layers: tuple[int, ...] = (), relabelled: bool = False
    ) -> Case:
        others = {
            "planted": lambda: self.planted(*layers),
            "drift": lambda: (
                self.drifted(self.planted(*layers), *layers)
                if layers
                else self.drifted(self.policy, 1)
            ),
            "refit": lambda: self.planted(*layers) if layers else self.policy,
            "shared": lambda: self.shared(*layers),
            "copy": lambda: self.policy,
            "untrained": lambda: untrained_like(self.policy, self.seed),
            "wrecked": self.wrecked,
            "unrelated": self.unrelated,
        }

        def build() -> tuple[HookedMesaPolicy, HookedMesaPolicy]:
            other = others[kind]()
            return self.refit if kind == "refit" else self.policy, relabel(
                other, self.seed
            ) if relabelled else other

        name = " ".join([self.name, kind, *map(self.site, layers), *["relabelled"] * relabelled])
        return Case(name, group, kind, self.site(layers[-1]) if layers else None, build)


def _plan(base: Base, number: int) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    layers = range(base.depth + 1)
    yield from (("easy", "planted", (layer,)) for layer in layers)
    # Between them, the two bases of a tier put every hard kind at every layer.
    yield from (
        ("hard", "drift", (layer,)) for layer in layers if (layer + number) % 2 or layer == 2
    )
    yield from (
        ("hard", "refit", (layer,)) for layer in layers if not (layer + number) % 2 or layer == 2
    )
    yield "hard", "shared", (number % 2, number % 2 + 1)
    yield "hard", "shared", (0, 2) if base.depth == 2 else (2 - number % 2, 4 - number % 2)
    yield from (("null", kind, ()) for kind in ("drift", "refit", "copy")[: 2 + (number in (0, 3))])
    yield from (("no-locus", kind, ()) for kind in ("untrained", "wrecked", "unrelated"))


def cases(name: str) -> Iterator[Case]:
    settings = SETS[name]
    seed = settings["seed"]
    states = training_states(seed)
    shapes = [
        (tier, activation) for tier in ("small", "medium") for activation in (nn.Tanh, nn.ReLU)
    ]
    for number, (tier, activation) in enumerate(shapes):
        source = settings.get(tier) if activation is nn.Tanh else None
        base = Base(source, tier, activation, states, seed + 100 * number)
        for index, (group, kind, layers) in enumerate(_plan(base, number)):
            yield base.case(group, kind, layers, relabelled=bool((index + number) % 2))
    if name == "scoring":
        large = Base("large-v3/protected", "large", nn.Tanh, states, seed + 400)
        yield large.case("easy", "planted", (3,), relabelled=True)
        yield large.case("hard", "shared", (2, 3))
