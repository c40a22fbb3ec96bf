"""One network that holds several, and chooses among them at each step.

A `when` becomes a layer on the raw observation. An edit inside the driver that has one becomes one
more version of the driver.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import reduce
from itertools import compress, islice, product
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from hookedmesa.analyses.channels import ByKey, by_key
from hookedmesa.analyses.failures.monitor import Monitor
from hookedmesa.analyses.rules import Clause, Where
from hookedmesa.envs.plan import PartEncoder
from hookedmesa.errors import InputError, option
from hookedmesa.interventions.donors import Constant, Live
from hookedmesa.interventions.edits import Replace, Switch
from hookedmesa.interventions.intervention import Intervention
from hookedmesa.policy.distributions import Gaussian
from hookedmesa.policy.encoder import DictEncoder, Encoder, ObservationEncoder, parts_of
from hookedmesa.policy.heads import ActionHead, Outputs
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.layers import positions
from hookedmesa.policy.sites import ACTION, Site
from hookedmesa.policy.trees import Rows, Tree, count, leaves, with_leaves
from hookedmesa.policy.wiring import action_output

MOST_CONDITIONS = 3
State = list[Tensor]
Edits = list[Intervention]
Layers = dict[object, nn.Module]
Parts = dict[str, ObservationEncoder]
Column = Float[Tensor, "row 1"]


def require_bounds(policy: HookedMesaPolicy, needed_by: str) -> None:
    head = policy.head
    if not head.has_bounds and (head.kind == "clip" or head.env_bounds):
        raise InputError(
            f"{policy.info.name} takes its actions' bounds from its environment, and {needed_by} "
            f"needs them now. Export it with {option('env', 'ID')}, or load it with "
            f"{option('action_bounds', 'LOW,HIGH')}."
        )


def with_constant(each: Intervention, site: Site, value: Tensor) -> Tensor:
    """`value`, after an edit whose donor is a `Constant`."""
    assert isinstance(each.donor, Constant)
    return each.apply(site, value, torch.as_tensor(each.donor.value).to(value).expand_as(value))


def places_of(when: Where) -> list[tuple[Clause, str | None, int]]:
    """Each clause, with the key that it reads and its channel there. The step's number has None."""
    keys = [*when.signals.keys, None]
    return [(c, keys[c.column], c.column - keys.index(keys[c.column])) for c in when.rule.clauses]


def least_not_below(clause: Clause) -> float:
    """The float32 threshold that divides float32 readings just as the clause's own does."""
    nearest = np.float32(clause.threshold)
    is_under = float(nearest) < clause.threshold
    return float(np.nextafter(nearest, np.float32(np.inf)) if is_under else nearest)


def _channels(values: Float[Tensor, "row ..."], part: ObservationEncoder) -> Tensor:
    """Flat, and in the environment's own numbers. Discrete ones come as one-hot codes."""
    if part.categories is None:
        return values.flatten(1) if values.ndim > 1 else values[:, None]
    codes = values.split(part.categories, dim=1)
    numbers = torch.cat([(hot * torch.arange(hot.shape[1])).sum(1, True) for hot in codes], dim=1)
    return numbers if part.first is None else numbers + part.first


def _where(chosen: Bool[Tensor, "row 1"], new: Tensor, old: Tensor, batch_axis: int = 0) -> Tensor:
    shape = [-1 if axis == batch_axis else 1 for axis in range(old.ndim)]
    return torch.where(chosen.reshape(shape), new, old)


class Encoding(nn.Module):
    """One network's normaliser, on observations that several share."""

    def __init__(self, encoder: Encoder, dtype: torch.dtype) -> None:
        super().__init__()
        self.keys, self.dtype = list(parts_of(encoder)), dtype
        self.parts = nn.ModuleList(
            ObservationEncoder(p.input_shape, p.mean, p.std, p.clip) if p.categories else p
            for p in parts_of(encoder).values()
        )

    def forward(self, obs: ByKey) -> Rows:
        inputs: ByKey = {}
        for key, part in zip(self.keys, self.parts, strict=True):
            assert isinstance(part, ObservationEncoder)
            inputs[key] = part(part.raw(part.as_rows(obs[key].clone()), self.dtype), self.dtype)
        return inputs.get("", inputs)


class RuleHolds(nn.Module):
    """1 where it does, and 0 elsewhere. `shapes` are those of the arrays that it reads."""

    def __init__(self, when: Where, parts: Parts) -> None:
        super().__init__()
        self.inside, self.parts, self.places = when.inside, parts, places_of(when)
        self.shapes = {k: (when.signals.keys.count(k),) for _, k, _ in self.places if k is not None}

    def forward(self, obs: ByKey, step: list[Column]) -> Column:
        sides = []
        for clause, key, channel in self.places:
            values = step[0] if key is None else _channels(obs[key], self.parts[key])
            below = (values.narrow(1, channel, 1) < least_not_below(clause)).float()
            sides.append(below if clause.below else 1 - below)
        holds = sides[0] * sides[-1]
        return holds if self.inside else 1 - holds


class AlarmIsUp(nn.Module):
    """Likewise."""

    def __init__(self, monitor: Monitor, parts: Parts, dtype: torch.dtype) -> None:
        super().__init__()
        self.shapes, self.parts, self.site = monitor.shapes, parts, None
        if (policy := monitor.policy) is not None and monitor.site is not None:
            layers = positions(policy.net)[: policy.stops[monitor.site]]
            self.encoding, self.site = Encoding(policy.encoder, dtype), policy.site(monitor.site)
            self.layers = nn.Sequential(*(layer for _, layer in layers if layer is not None))
            self.shapes = {}
        self.risk = deepcopy(monitor.net).to(dtype)

    def forward(self, obs: ByKey, step: list[Column]) -> Column:
        if self.site is None:
            features = torch.cat([_channels(obs[key], self.parts[key]) for key in self.shapes], 1)
        else:
            features = self.site.unit_means(self.layers(self.encoding(obs)))
        # Written so that NaN sets it off.
        return 1 - (self.risk(features) <= 0).float()  # type: ignore[no-any-return]


class Member(nn.Module):
    """One policy without its head. Its state is a flat list, with rows along `axes`."""

    def __init__(self, policy: HookedMesaPolicy, dtype: torch.dtype) -> None:
        super().__init__()
        self.encoding, self.net, memory = Encoding(policy.encoder, dtype), policy.net, policy.memory
        self.layout = None if memory is None else memory.layout
        self.axes = [] if memory is None else [part.batch_axis for part in memory.parts]

    def forward(self, obs: ByKey, state: State) -> tuple[Outputs, State]:
        if not state:
            return action_output(self.net(self.encoding(obs)), count(obs)), []
        own = with_leaves(self.layout, [part.clone() for part in state])
        result, following = self.net(self.encoding(obs), own)
        return action_output(result, count(obs)), leaves(following)


class Switching(nn.Module):
    """It gives logits or means, or else the action itself where continuous actions are edited.

    Args:
        versions: Of the driver, for each way in which the first conditions can hold.
        whens: Those conditions, and then any others of `last`, each with its layer.
        last: The edits of the action, with networks as their `Live` donors.
    """

    def __init__(self, versions: list[HookedMesaPolicy], whens: Layers, last: Edits) -> None:
        super().__init__()
        driver, dtype = versions[0], versions[0].dtype
        donors = [each.donor.policy for each in last if isinstance(each.donor, Live)]
        self.when = nn.ModuleList(whens.values())
        self.driver = nn.ModuleList(drivers := [Member(each, dtype) for each in versions])
        self.donor = nn.ModuleList(others := [Member(each, dtype) for each in donors])
        self.heads = nn.ModuleList(each.head for each in donors)
        self.site, self.head = driver.site(ACTION), driver.head
        self.axes = [each.axes for each in (drivers[0], *others)]
        # Without their donors and conditions, which a copy of this module should not carry.
        self.last = []
        for each in last:
            is_live = isinstance(each.donor, Live)
            bare = Intervention(ACTION, each.edit, Constant() if is_live else each.donor)
            when = None if each.when is None else list(whens).index(each.when)
            self.last.append((bare, is_live, when))

    def _driven(self, obs: ByKey, state: State, holds: list[Tensor]) -> tuple[Outputs, State]:
        ways = product((False, True), repeat=len(self.driver).bit_length() - 1)
        output, following = self.driver[0](obs, state)
        for way, version in islice(zip(ways, self.driver, strict=True), 1, None):
            # A later version has every edit of an earlier one that it overrides.
            chosen = reduce(Tensor.__and__, compress(holds, way))
            new, after = version(obs, state)
            output = _where(chosen, new, output)
            following = list(map(_where, [chosen] * len(after), after, following, self.axes[0]))
        return output, following

    def _logits(self, edit: object, own: Outputs, donated: Outputs) -> Outputs:
        """A discrete action is handed over by taking the logits that choose it."""
        if isinstance(edit, Switch):
            first = 0 if self.head.first is None else self.head.first
            is_old = own.argmax(dim=1, keepdim=True) == edit.old - first
            is_new = donated.argmax(dim=1, keepdim=True) == edit.new - first
            return _where(is_old & is_new, donated, own)
        assert isinstance(edit, Replace)
        if edit.units is None:
            return donated
        sizes = self.head.sizes or [own.shape[1] // self.site.units] * self.site.units
        taken = [unit in edit.units for unit, size in enumerate(sizes) for _ in range(size)]
        return torch.where(torch.tensor(taken), donated, own)

    def forward(self, obs: Rows, state: Sequence[Tensor] = ()) -> Tree:
        given, remaining = by_key(obs), iter(state)
        own, *theirs = (list(islice(remaining, len(axes))) for axes in self.axes)
        step = list(remaining)
        holds = [when(given, step) > 0.5 for when in self.when]
        value, following = self._driven(given, own, holds)
        if self.last and not self.head.discrete:
            value = self.head(value)
        donors = zip(self.donor, self.heads, theirs, strict=True)
        for each, is_live, when in self.last:
            if is_live:
                donor, head, memory = next(donors)
                donated, after = donor(given, memory)
                following = following + after
                if self.head.discrete:
                    new = self._logits(each.edit, value, donated)
                else:
                    new = each.apply(self.site, value, head(donated))
            else:
                new = with_constant(each, self.site, value)
            value = new if when is None else _where(holds[when], new, value)
        return (value, (*following, *(each + 1 for each in step))) if state else value


def _shared_input(networks: Sequence[HookedMesaPolicy]) -> Parts:
    """All that any of them reads, not yet normalised."""
    parts: Parts = {}
    for policy in networks:
        for key, part in parts_of(policy.encoder).items():
            layout = (part.categories, part.raw_shape, part.channels_first)
            bare = ObservationEncoder(part.shape, None, None, None, *layout)
            bare.first = part.first
            shared = parts.setdefault(key, bare)
            fits = shared.categories == part.categories and part.takes(shared.shape or ())
            if not fits or ("" in parts and len(parts) > 1):
                names = f"{networks[0].info.name} and {policy.info.name}"
                raise InputError(f"{names} take their observations in different forms.")
    return parts


def _layer_of(when: Any, parts: Parts, driver: HookedMesaPolicy) -> nn.Module:
    """`parts` gains any array that only the `when` reads."""
    dtype = driver.dtype
    layer = RuleHolds(when, parts) if isinstance(when, Where) else AlarmIsUp(when, parts, dtype)
    for key, shape in layer.shapes.items():
        shared = parts.setdefault(key, ObservationEncoder(shape))
        if np.prod(shape) != np.prod(shared.shape or ()) or ("" in parts and len(parts) > 1):
            raise InputError(f"A `when` reads other observations than {driver.info.name}.")
    return layer


def _check_action_edits(networks: Sequence[HookedMesaPolicy], last: Edits) -> None:
    driver = networks[0]
    for policy in networks:
        name, head = policy.info.name, policy.head
        if policy.remembers_action:
            raise InputError(
                f"{name} keeps its past action in its state, and a file cannot tell it that "
                "another was sent."
            )
        require_bounds(policy, "an edit of the action")
        if policy.info.head_unstated and head.kind == "identity":
            raise InputError(f"{name} has no head. Export it with {option('env', 'ID')}.")
        alike = str(head) == str(driver.head) or not (head.discrete or driver.head.discrete)
        if not alike or policy.outputs != driver.outputs:
            raise InputError(f"{name} ({head}) has other actions than {driver.info.name}.")
    for each in last:
        is_switch = type(each.edit) is Switch
        if is_switch and (driver.site(ACTION).shape or driver.head.masked):
            raise InputError("A file can switch only a single discrete action, without masks.")
        hands_over = isinstance(each.donor, Live) and (is_switch or type(each.edit) is Replace)
        if driver.head.discrete and not hands_over:
            raise InputError(
                "A file can only hand a discrete action over to another network. Edit the logits, "
                f"at {list(driver.wiring.sites)[-1]}."
            )


def switching(
    driver: HookedMesaPolicy, inner: Edits, last: Edits, edited: Callable[[Edits], HookedMesaPolicy]
) -> HookedMesaPolicy:
    """`last` edit the action. `edited` builds some of `inner` in, as if they had no `when`."""
    donors = [each.donor.policy for each in last if isinstance(each.donor, Live)]
    if last:
        _check_action_edits([driver, *donors], last)
    inside = list(dict.fromkeys(each.when for each in inner if each.when is not None))
    if len(inside) > MOST_CONDITIONS:
        raise InputError(f"A file holds edits under at most {MOST_CONDITIONS} different `when`.")
    whens = list(dict.fromkeys([*inside, *(each.when for each in last if each.when is not None)]))
    watched = [when.policy for when in whens if isinstance(when, Monitor) and when.policy]
    parts, versions = _shared_input([driver, *donors, *watched]), []
    layers: Layers = {when: _layer_of(when, parts, driver) for when in whens}
    for way in product((False, True), repeat=len(inside)):
        versions.append(edited([e for e in inner if e.when in (None, *compress(inside, way))]))
    net = Switching(versions, layers, last).to(driver.dtype)
    counts = any(isinstance(w, Where) and w.signals.step_column in w.rule.columns for w in whens)
    memories = [each.memory for each in (driver, *donors) if each.memory is not None]

    def first_state(rows: int) -> tuple[Tensor, ...]:
        own = leaves([memory.unpack(memory.start(rows)) for memory in memories])
        return (*own, torch.zeros(rows, 1)) if counts else tuple(own)

    # A network that is shown a part of the observation was trained with other wrappers.
    widest = next((p for p in (driver, *donors) if not isinstance(p.encoder, PartEncoder)), driver)
    distribution = driver.distribution
    if last or (isinstance(distribution, Gaussian) and distribution.branch is not None):
        distribution = None
    return HookedMesaPolicy(
        net,
        head=ActionHead("identity") if last and not driver.head.discrete else driver.head,
        encoder=parts[""] if "" in parts else DictEncoder(parts),
        initial_state=first_state if memories or counts else None,
        distribution=distribution,
        info=replace(driver.info, environment=widest.info.environment),
    )
