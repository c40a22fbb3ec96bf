"""What an edit does to the actions in a sample of states, which takes no episode to work out.

Edits that change the actions alike will do about alike, whichever numbers they change.
"""

from collections.abc import Mapping, Sequence
from functools import cache, partial

import numpy as np
import torch
from gymnasium import spaces
from jaxtyping import Bool, Float
from torch import Tensor

from hookedmesa.analyses.failures.history import History
from hookedmesa.analyses.failures.warning import warnings_for
from hookedmesa.analyses.repair.edits import Direction, Edit, Editor, Gate
from hookedmesa.analyses.rules import Rule
from hookedmesa.envs.observed import vectors
from hookedmesa.episodes.states import States, activations, visited_states
from hookedmesa.interventions.intervention import network_of, weights_in
from hookedmesa.policy.actor import Decision
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.wiring import Tap, keeping

# From so many of the best episodes, and as many of the worst.
EPISODES, MOST_STATES, FEWEST_STATES, WEIGHTS_TIMES_STATES = 4, 320, 32, 30_000_000
COMPONENTS, EDITED_LAYERS = 3, 2
# An alarm that only starts an edit may be raised far more readily than one that calls a person.
FALSE_ALARMS = 0.25
Effects = Float[Tensor, "_edit value"]


def _directions(
    network: HookedMesaPolicy, sound: States, failing: States, has_channels: bool
) -> list[Direction]:
    """At the last hidden layers. Where there are no channels to edit, these have to do it all."""
    found = []
    for name in [n for n in network.hidden_layers if network.site(n).feeds_action][-EDITED_LAYERS:]:
        means = network.site(name).unit_means
        both = (activations(network, own, name, means) for own in (sound, failing))
        good, bad = (own.cpu().double() for own in both)
        centred = torch.cat([good, bad]) - torch.cat([good, bad]).mean(dim=0)
        own = {"the difference between good and bad episodes": good.mean(dim=0) - bad.mean(dim=0)}
        if not has_channels:
            components = torch.linalg.svd(centred, full_matrices=False).Vh[:COMPONENTS]
            own |= {f"its component {n}": each for n, each in enumerate(components, start=1)}
        for meaning, vector in own.items():
            if (length := vector.norm()) > 0:
                spread = (centred @ vector / length).std()
                found.append(Direction(name, vector / length * spread, meaning))
    return found


class Preview:
    """`scores` are those of the history's episodes, and more is better. For a controller, whose
    workings are hidden, an edit's effect is what it changes directly."""

    def __init__(self, history: History, scores: Float[np.ndarray, " episode"]) -> None:
        self._network, directions = network_of(history.agent), list[Direction]()
        most, self.steps = WEIGHTS_TIMES_STATES // (1 + weights_in([history.agent])), 0
        self.most_states = most = min(max(most, FEWEST_STATES), MOST_STATES)
        if self._network is None:
            rows = np.linspace(0, len(history.table) - 1, most).astype(int)
            self._channels = history.table[rows, : history.signals.step_column].astype(float)
            outputs = history.actions[rows].reshape(most, -1).double()
        else:
            ranked = np.argsort(-scores, kind="stable")
            ends = np.stack([ranked[:EPISODES], ranked[-EPISODES:]])
            trials = map(history.trial.on, history.endings.seeds[ends].tolist())
            sound, failing = (visited_states([self._network], own, most // 2) for own in trials)
            self.steps = int(history.lengths[ends].sum())
            self._states = States.joined([sound, failing])
            self._channels, self._fast = vectors(self._states.obs), self._network.for_episodes()
            directions = _directions(self._network, sound, failing, bool(self._channels.size))
            outputs = activations(self._network, self._states, list(self._network.wiring.sites)[-1])
        self._outputs = outputs.reshape(len(outputs), -1).cpu().double()
        warnings = warnings_for(history, FALSE_ALARMS, reads_layers=False)
        monitor = None if isinstance(warnings, str) else warnings.monitor
        self.editor = Editor(history, self._outputs.numpy(), directions, monitor)
        self._effect, self._holds = cache(self._change), cache(self._inside)
        self._unedited = self._behaviour(Edit())
        spread = self._unedited.var(dim=0).sum().sqrt() if self._network else 1.0
        self._scale = max(float(spread), 0.1) * len(self._unedited) ** 0.5

    def _inside(self, gate: Gate) -> Bool[Tensor, " row"]:
        if isinstance(gate, Rule):
            return torch.from_numpy(gate.holds(self._channels))
        if gate is not None and (monitor := self.editor.monitor) is not None:
            return monitor.risk_of(torch.from_numpy(self._channels)) > monitor.threshold
        return torch.ones(len(self._channels), dtype=torch.bool)

    def _of_controller(self, edit: Edit) -> Float[Tensor, "row value"]:
        parts, editor = [], self.editor
        channels = "channel", torch.from_numpy(self._channels), editor.channels
        for on, values, scale in (channels, ("action", self._outputs, editor.outputs)):
            both = editor.affine(edit, on)
            edited = values if both is None else values * both[0] + both[1]
            parts.append(edited / torch.from_numpy(scale.spreads).clamp(min=1e-12))
        for knob, _ in edit.terms:
            if knob.on == "choice":
                parts[1] = torch.full_like(parts[1], knob.place / editor.outputs.spreads[0])
        return torch.cat([parts[0] / max(1, parts[0].shape[1]) ** 0.5, parts[1]], dim=1)

    def taps(self, edit: Edit) -> dict[str, Tap]:
        """As if it acted everywhere, with any edits of the agent's own."""

        def tap(site: str, value: Tensor) -> Tensor:
            for each in (each for each in arm if each.site == site):
                value = each.apply(self._fast.site(site), value, value)
            return value

        arm = [each for each in self.editor.interventions(Edit(edit.terms)) if each.when is None]
        return {each.site: partial(tap, each.site) for each in arm}

    @torch.no_grad()
    def decide(
        self, taps: Mapping[str, Tap], states: States, sites: Sequence[str] = ()
    ) -> tuple[Decision, dict[str, Tensor]]:
        """With `sites` to keep, the critic runs too."""
        assert self._network is not None
        (obs, memory), kept = states.inputs(self._network), dict[str, Tensor]()
        taps, mask = keeping(taps, sites, kept), states.allowed(self._network)
        return self._fast.run(obs, taps, memory, mask=mask, whole=bool(sites)), kept

    def softened(self, decision: Decision) -> Float[Tensor, "row value"]:
        """The actions. A near miss of a choice counts a little."""
        head = self._fast.head
        if not head.discrete or decision.centre is None:
            return decision.result.float().cpu().nan_to_num()
        scores: Tensor = decision.centre.float().cpu() / (0.3 * self.editor.outputs.spreads[0])
        if head.kind == "binary":
            return scores.nan_to_num().sigmoid()
        groups = scores.nan_to_num().split(head.sizes or scores.shape[1], dim=1)
        return torch.cat([group.softmax(dim=1) for group in groups], dim=1)

    def _behaviour(self, edit: Edit) -> Float[Tensor, "row value"]:
        if self._network is None:
            return self._of_controller(edit).float()
        return self.softened(self.decide(self.taps(edit), self._states)[0])

    def _change(self, edit: Edit) -> Float[Tensor, " value"]:
        change = (self._behaviour(edit) - self._unedited) * self._holds(edit.gate)[:, None]
        return change.flatten().div(self._scale)

    def oversteps(self, edit: Edit) -> bool:
        """Whether a network's actions leave their bounds, which they keep to without the edit."""
        if self._network is None or not isinstance(space := self.editor.space, spaces.Box):
            return False
        both = self._unedited.numpy(), self._behaviour(edit)[self._holds(edit.gate)].numpy()
        low, high = space.low.ravel(), space.high.ravel()
        before, after = (np.allclose(own, own.clip(low, high), atol=1e-4) for own in both)
        return before and not after

    def effects(self, edits: Sequence[Edit]) -> Effects:
        """The length of each is about the change of the action, in units of the actions' spread."""
        return torch.stack([self._effect(edit) for edit in edits])

    def sizes(self, edits: Sequence[Edit]) -> Float[np.ndarray, " edit"]:
        return np.asarray(self.effects(edits).norm(dim=1).numpy())
