"""What an edit does to the actions in a sample of states, which takes no episode to work out.

Edits that change the actions alike will do about alike, whichever numbers they change.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from hookedmesa.analyses.failures.history import History
from hookedmesa.analyses.failures.monitor import Monitor
from hookedmesa.analyses.failures.warning import warnings_for
from hookedmesa.analyses.repair.edits import Direction, Edit, Editor, Gate
from hookedmesa.analyses.rules import Rule
from hookedmesa.envs.observed import vectors
from hookedmesa.episodes.states import States, activations, visited_states
from hookedmesa.interventions.intervention import Intervention, network_of, weights_in
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.trees import concatenated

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
        good, bad = (
            activations(network, own, name, means).cpu().double() for own in (sound, failing)
        )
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


def _monitor(history: History) -> Monitor | None:
    warnings = warnings_for(history, FALSE_ALARMS, reads_layers=False)
    return None if isinstance(warnings, str) else warnings.monitor


class Preview:
    """For a controller, whose workings are hidden, an edit's effect is what it changes directly.

    Args:
        history: Of the agent.
        scores: Those of its episodes. More is better.
    """

    def __init__(self, history: History, scores: Float[np.ndarray, " episode"]) -> None:
        self._network, directions = network_of(history.agent), list[Direction]()
        most = int(
            np.clip(
                WEIGHTS_TIMES_STATES / (1 + weights_in([history.agent])), FEWEST_STATES, MOST_STATES
            )
        )
        if self._network is None:
            rows = np.linspace(0, len(history.table) - 1, most).astype(int)
            self._channels = history.table[rows, : history.signals.step_column].astype(float)
            outputs = history.actions[rows].reshape(most, -1).double()
        else:
            ranked = history.endings.seeds[np.argsort(-scores, kind="stable")].tolist()
            ends = (history.trial.on(own) for own in (ranked[:EPISODES], ranked[-EPISODES:]))
            sound, failing = (visited_states([self._network], own, most // 2) for own in ends)
            self._states = States(*concatenated([(s.obs, s.memories) for s in (sound, failing)]))
            self._channels, self._fast = vectors(self._states.obs), self._network.for_episodes()
            directions = _directions(self._network, sound, failing, bool(self._channels.size))
            outputs = activations(self._network, self._states, list(self._network.wiring.sites)[-1])
        self._outputs = outputs.reshape(len(outputs), -1).cpu().double()
        self.editor = Editor(history, self._outputs.numpy(), directions, _monitor(history))
        self._known: dict[Edit, Float[Tensor, " value"]] = {}
        self._inside: dict[Gate, Bool[Tensor, " row"]] = {}
        self._unedited = self._behaviour(Edit())
        spread = self._unedited.var(dim=0).sum().sqrt() if self._network else 1.0
        self._scale = max(float(spread), 0.1) * len(self._unedited) ** 0.5

    def _holds(self, gate: Gate) -> Bool[Tensor, " row"]:
        if gate not in self._inside:
            inside = torch.ones(len(self._channels), dtype=torch.bool)
            if isinstance(gate, Rule):
                inside = torch.from_numpy(gate.holds(self._channels))
            elif gate is not None and (monitor := self.editor.monitor) is not None:
                inside = monitor.risk_of(torch.from_numpy(self._channels)) > monitor.threshold
            self._inside[gate] = inside
        return self._inside[gate]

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

    @torch.no_grad()
    def _behaviour(self, edit: Edit) -> Float[Tensor, "row value"]:
        """As if it acted everywhere. A choice is softened, so that a near miss counts a little."""
        if self._network is None:
            return self._of_controller(edit).float()
        network, (obs, memory) = self._network, self._states.inputs(self._network)

        def tap(each: Intervention, value: Tensor) -> Tensor:
            return each.apply(network.site(each.site), value, value)

        taps = {each.site: partial(tap, each) for each in self.editor.interventions(edit)}
        decision = self._fast.run(obs, taps, memory)
        if not network.head.discrete or decision.centre is None:
            return decision.result.float().cpu().nan_to_num()
        scores: Tensor = decision.centre.float().cpu().nan_to_num() / (
            0.3 * self.editor.outputs.spreads[0]
        )
        if network.head.kind == "binary":
            return scores.sigmoid()
        groups = scores.split(network.head.sizes or scores.shape[1], dim=1)
        return torch.cat([group.softmax(dim=1) for group in groups], dim=1)

    def effects(self, edits: Sequence[Edit]) -> Effects:
        """The length of each is about the change of the action, in units of the actions' spread."""
        for edit in edits:
            if edit not in self._known:
                change = (self._behaviour(edit) - self._unedited) * self._holds(edit.gate)[:, None]
                self._known[edit] = change.flatten() / self._scale
        return torch.stack([self._known[edit] for edit in edits])

    def sizes(self, edits: Sequence[Edit]) -> Float[np.ndarray, " edit"]:
        return np.asarray(self.effects(edits).norm(dim=1).numpy())
