"""A warning before a policy fails, and its file."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from hookedmesa.errors import InputError, reading
from hookedmesa.formats import container
from hookedmesa.formats.native.policy_file import policy_from_bytes, policy_to_bytes
from hookedmesa.policy.discovery import Observation
from hookedmesa.policy.encoder import as_tensor
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.step import Step
from hookedmesa.policy.trees import Tree
from hookedmesa.policy.wiring import keeping

FORMAT_VERSION, MONITOR_FILE = 1, "monitor.safetensors"
# The calibration is in the last bias, so that an exported graph needs no number beside it.
ALARM_ABOVE = 0.5
Shapes = Mapping[str, tuple[int, ...]]


class Reading(NamedTuple):
    """What `Monitor.step` gives. `state` is for the next step, and None without memory."""

    risk: Float[Tensor, "..."]
    alarm: Bool[Tensor, "..."]
    state: Tree


def risk_network(sizes: list[int]) -> nn.Sequential:
    layers = [(nn.Linear(a, b), nn.ReLU()) for a, b in zip(sizes, [*sizes[1:], 1], strict=True)]
    return nn.Sequential(*[layer for pair in layers for layer in pair][:-1])


class Monitor:
    """It warns that a policy is about to fail. `failures` fits one, and `load_monitor` opens one.

    It is also a `when`, which holds while its alarm is up.

    Attributes:
        net: From what it reads to the logit of the risk.
        shapes: Those of the observation's arrays that it reads, by key, or under "".
        policy: If it reads a hidden layer instead, the policy that has it.
        site: That layer. It reads each unit's mean.
    """

    def __init__(
        self,
        net: nn.Sequential,
        shapes: Shapes,
        policy: HookedMesaPolicy | None = None,
        site: str | None = None,
    ) -> None:
        self.net, self.shapes = net.double().requires_grad_(False), dict(shapes)
        self.policy, self.site = policy, site
        self._fast: HookedMesaPolicy | None = None
        # As a `when`: by place, the last step that was seen, and the memory before and after it.
        self._memories: dict[int, tuple[int, Tensor, Tensor]] = {}

    @property
    def threshold(self) -> float:
        """The risk above which the alarm is up: 0.5. `false_alarms` sets how readily that is."""
        return ALARM_ABOVE

    @property
    def has_memory(self) -> bool:
        return self.policy is not None and self.policy.has_memory

    def _channels(self, obs: Observation) -> Float[Tensor, "*batch channel"]:
        given = obs if isinstance(obs, Mapping) else {"": obs}
        parts = []
        for key, shape in self.shapes.items():
            if key not in given:
                raise InputError(f"The monitor reads {f'the key {key!r}' if key else 'one array'}.")
            part = as_tensor(given[key])
            part = part[..., None] if shape == (1,) and part.shape[-1:] != (1,) else part
            if part.shape[part.ndim - len(shape) :] != shape:
                raise InputError(
                    f"The monitor reads observations of shape {shape}, not {tuple(part.shape)}."
                )
            parts.append(part.reshape(*part.shape[: -len(shape)], math.prod(shape)).double())
        # A single number may have been a batch of one, which the other arrays tell.
        return torch.cat(torch.atleast_2d(parts) if any(p.ndim > 1 for p in parts) else parts, -1)

    def risk_of(self, features: Float[Tensor, "*batch feature"]) -> Float[Tensor, "*batch"]:
        """What is no number is itself a danger."""
        logits: Tensor = self.net(features.cpu().double())[..., 0]
        return logits.sigmoid().nan_to_num(1.0).to(features.device)

    def initial_state(self, batch: int) -> Tree:
        """The state at the start of `batch` episodes. None for a monitor without memory."""
        return self.policy.initial_state(batch) if self.policy and self.has_memory else None

    @torch.no_grad()
    def step(self, obs: Observation, state: Tree) -> Reading:
        """The risk and the alarm, with the next state.

        Args:
            obs: Raw observations, with a batch axis in front or alone.
            state: From `initial_state` or the last step. None starts an episode.
        """
        if self.policy is None or self.site is None:
            risk, state = self.risk_of(self._channels(obs)), None
        else:
            output = self.policy.step(obs, state, names_filter=self.site)
            site, value = self.policy.site(self.site), output.cache[self.site]
            front = value.shape[: value.ndim - len(site.shape)]
            risk = self.risk_of(site.unit_means(value.reshape(-1, *site.shape))).reshape(front)
            state = output.state if self.has_memory else None
        return Reading(risk, risk > ALARM_ABOVE, state)

    def risk(self, obs: Observation, state: Tree = None) -> Float[Tensor, "..."]:
        """From 0 to 1. It ranks states, and is no probability. The arguments are as for `step`."""
        if state is None and self.has_memory:
            raise InputError(
                "This monitor has memory, and would forget everything here. Use "
                "monitor.step(obs, state), starting from monitor.initial_state(batch)."
            )
        return self.step(obs, state).risk

    def alarm(self, obs: Observation, state: Tree = None) -> Bool[Tensor, "..."]:
        """Whether the risk is above the threshold. The arguments are as for `step`."""
        return self.risk(obs, state) > ALARM_ABOVE

    def _memory_at(
        self, step: Step, first: Float[Tensor, "row memory"]
    ) -> Float[Tensor, "row memory"]:
        for row, place in enumerate(step.places.tolist() if step.number else ()):
            number, before, after = self._memories.get(place, (-2, first[row], first[row]))
            if step.number - number not in (0, 1):
                raise InputError("A monitor with memory must be asked at every step of an episode.")
            first[row] = after if number < step.number else before
        return first

    def __call__(self, step: Step) -> Bool[Tensor, " row"]:
        return self.risk_at(step) > ALARM_ABOVE

    @torch.no_grad()
    def risk_at(self, step: Step) -> Float[Tensor, " row"]:
        """For a `when` or a signal of your own. It keeps each episode's memory itself.

        Args:
            step: It must be given every one.
        """
        if self.policy is None or self.site is None:
            return self.risk(step.obs)
        self._fast = self._fast or self.policy.for_episodes()
        kept: dict[str, Tensor] = {}
        memory = self.policy.first_memory(len(step.rows)) if self.has_memory else None
        memory = memory if memory is None else self._memory_at(step, memory)
        taps = keeping({}, [self.site], kept)
        after = self._fast.run(self.policy.as_rows(step.obs), taps, memory).memory
        if memory is not None and after is not None:
            rows = zip(step.places.tolist(), memory, after, strict=True)
            self._memories |= {place: (step.number, old, new) for place, old, new in rows}
        return self.risk_of(self.policy.site(self.site).unit_means(kept[self.site]))

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_memories": {}, "_fast": None}

    def __repr__(self) -> str:
        return f"Monitor(reads {self.site or 'the observation'})"

    def to_bytes(self) -> bytes:
        tensors = {f"net.{name}": values for name, values in self.net.state_dict().items()}
        if self.policy is not None:
            content = np.frombuffer(policy_to_bytes(self.policy), np.uint8)
            tensors["policy"] = torch.from_numpy(content.copy())
        fields = {"site": self.site, "shapes": [*self.shapes.items()]}
        return container.encode("monitor", FORMAT_VERSION, tensors, fields)

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        """Write it for `load_monitor`, with the policy whose layer it reads, if any.

        Args:
            path: A new `.safetensors` file.
            overwrite: Whether it may replace one.
        """
        container.write(Path(path), self.to_bytes(), overwrite)


def load_monitor(path: str | Path) -> Monitor:
    """Open a monitor. No file can run code.

    Args:
        path: Its file, or the folder of a `failures` run.
    """
    file = Path(path, MONITOR_FILE) if Path(path).is_dir() else Path(path)
    with reading(file, "a monitor"):
        tensors, fields = container.decode("monitor", FORMAT_VERSION, file.read_bytes())
        stored = tensors.pop("policy", None)
        policy = None if stored is None else policy_from_bytes(stored.numpy().tobytes())
        sizes = [tensors[f"net.{2 * n}.weight"].shape[1] for n in range(len(tensors) // 2)]
        with torch.device("meta"):
            net = risk_network(sizes)
        weights = {name.removeprefix("net."): values for name, values in tensors.items()}
        net.load_state_dict(weights, assign=True)
        shapes = {str(key): tuple(map(int, shape)) for key, shape in fields["shapes"]}
        return Monitor(net, shapes, policy, policy.site(fields["site"]).name if policy else None)
