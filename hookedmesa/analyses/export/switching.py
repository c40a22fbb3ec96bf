"""One network that holds several, and chooses among them at each step.

An edit inside the driver that has a `when` becomes one more version of the driver.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice, product

import torch
from jaxtyping import Bool
from torch import Tensor, nn

from hookedmesa.analyses.export import conditions
from hookedmesa.analyses.export.conditions import AlarmIsUp, Encoding, Observed, RuleHolds
from hookedmesa.analyses.failures.monitor import Monitor
from hookedmesa.analyses.rules import Where
from hookedmesa.envs.plan import PartEncoder
from hookedmesa.errors import InputError, option
from hookedmesa.interventions.donors import Constant, Live
from hookedmesa.interventions.edits import Replace, Switch
from hookedmesa.interventions.intervention import Intervention
from hookedmesa.policy.distributions import Gaussian
from hookedmesa.policy.encoder import DictEncoder, ObservationEncoder, parts_of
from hookedmesa.policy.heads import ActionHead, Outputs
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import ACTION
from hookedmesa.policy.trees import Rows, Tree, count, leaves, with_leaves
from hookedmesa.policy.wiring import action_output

MOST_CONDITIONS = 3
State = list[Tensor]


def require_bounds(policy: HookedMesaPolicy, needed_by: str) -> None:
    head = policy.head
    if not head.has_bounds and (head.kind == "clip" or head.env_bounds):
        raise InputError(
            f"{policy.info.name} takes its actions' bounds from its environment, and {needed_by} "
            f"needs them now. Export it with {option('env', 'ID')}, or load it with "
            f"{option('action_bounds', 'LOW,HIGH')}."
        )


class Member(nn.Module):
    """One policy without its head. Its state is a flat list."""

    def __init__(self, policy: HookedMesaPolicy, dtype: torch.dtype) -> None:
        super().__init__()
        self.encoding, self.net = Encoding(policy.encoder, dtype), policy.net
        self.layout = None if policy.memory is None else policy.memory.layout

    def forward(self, obs: Observed, state: State) -> tuple[Outputs, State]:
        if not state:
            return action_output(self.net(self.encoding(obs)), count(obs)), []
        own = with_leaves(self.layout, [part.clone() for part in state])
        result, following = self.net(self.encoding(obs), own)
        return action_output(result, count(obs)), leaves(following)


def _where(chosen: Bool[Tensor, "row 1"], new: Tensor, old: Tensor, batch_axis: int = 0) -> Tensor:
    shape = [-1 if axis == batch_axis else 1 for axis in range(old.ndim)]
    return torch.where(chosen.reshape(shape), new, old)


class Switching(nn.Module):
    """It gives logits or means, or else the action itself where continuous actions are edited.

    Args:
        versions: Of the driver, for each way in which the first conditions can hold.
        whens: Those conditions, and then any others of `last`.
        last: The edits of the action, with networks as their `Live` donors.
        parts: How the observation comes.
    """

    def __init__(
        self,
        versions: Sequence[HookedMesaPolicy],
        whens: Sequence[object],
        last: Sequence[Intervention],
        parts: dict[str, ObservationEncoder],
    ) -> None:
        super().__init__()
        driver, dtype = versions[0], versions[0].dtype
        donors = [each.donor.policy for each in last if isinstance(each.donor, Live)]
        self.when = nn.ModuleList()
        for when in whens:
            if isinstance(when, Where):
                self.when.append(RuleHolds(when, parts))
            elif isinstance(when, Monitor):
                self.when.append(AlarmIsUp(when, parts, dtype))
        self.driver = nn.ModuleList(Member(each, dtype) for each in versions)
        self.donor = nn.ModuleList(Member(each, dtype) for each in donors)
        self.heads = nn.ModuleList(each.head for each in donors)
        self.counts = any(map(conditions.counts_steps, whens))
        self.site, self.head = driver.site(ACTION), driver.head
        self.axes = [
            [] if each.memory is None else [part.batch_axis for part in each.memory.parts]
            for each in (driver, *donors)
        ]
        # Without their donors and conditions, which a copy of this module should not carry.
        self.last = [
            (
                Intervention(ACTION, each.edit, each.donor if _is_constant(each) else Constant()),
                not _is_constant(each),
                None if each.when is None else whens.index(each.when),
            )
            for each in last
        ]

    def _driven(self, obs: Observed, state: State, holds: list[Tensor]) -> tuple[Outputs, State]:
        ways = product((False, True), repeat=len(self.driver).bit_length() - 1)
        output, following = self.driver[0](obs, state)
        for way, version in islice(zip(ways, self.driver, strict=True), 1, None):
            # A later version has every edit of an earlier one that it overrides.
            chosen, *others = (each for each, is_on in zip(holds, way, strict=False) if is_on)
            for other in others:
                chosen = chosen & other
            new, after = version(obs, state)
            output = _where(chosen, new, output)
            moved = zip(after, following, self.axes[0], strict=True)
            following = [_where(chosen, *each) for each in moved]
        return output, following

    def _logits(self, edit: object, own: Outputs, donated: Outputs) -> Outputs:
        """A discrete action is handed over by taking the logits that choose it."""
        head = self.head
        if isinstance(edit, Switch):
            first = 0 if head.first is None else head.first
            is_old = own.argmax(dim=1, keepdim=True) == edit.old - first
            is_new = donated.argmax(dim=1, keepdim=True) == edit.new - first
            return _where(is_old & is_new, donated, own)
        assert isinstance(edit, Replace)
        if edit.units is None:
            return donated
        sizes = head.sizes or [own.shape[1] // self.site.units] * self.site.units
        taken = [unit in edit.units for unit, size in enumerate(sizes) for _ in range(size)]
        return torch.where(torch.tensor(taken), donated, own)

    def forward(self, obs: Rows, state: Sequence[Tensor] = ()) -> Tree:
        given, remaining = obs if isinstance(obs, dict) else {"": obs}, iter(state)
        own, *theirs = (list(islice(remaining, len(axes))) for axes in self.axes)
        step, discrete = list(remaining), self.head.discrete
        holds = [when(given, step) > 0.5 for when in self.when]
        value, following = self._driven(given, own, holds)
        if self.last and not discrete:
            value = self.head(value)
        donors = zip(self.donor, self.heads, theirs, strict=True)
        for each, is_live, when in self.last:
            if is_live:
                donor, head, memory = next(donors)
                donated, after = donor(given, memory)
                donated, following = donated if discrete else head(donated), following + after
            else:
                assert isinstance(each.donor, Constant)
                donated = torch.as_tensor(each.donor.value).to(value).expand_as(value)
            if discrete:
                new = self._logits(each.edit, value, donated)
            else:
                new = each.apply(self.site, value, donated)
            value = new if when is None else _where(holds[when], new, value)
        return (value, (*following, *(each + 1 for each in step))) if state else value


def _is_constant(each: Intervention) -> bool:
    return not isinstance(each.donor, Live)


def _shared_input(
    networks: Sequence[HookedMesaPolicy], whens: Sequence[object]
) -> dict[str, ObservationEncoder]:
    """All that anything reads, not yet normalised."""
    parts: dict[str, ObservationEncoder] = {}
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
    for when in whens:
        for key, shape in conditions.shapes_read(when).items():
            shared = parts.setdefault(key, ObservationEncoder(shape))
            if torch.Size(shape).numel() != torch.Size(shared.shape or ()).numel() or (
                "" in parts and len(parts) > 1
            ):
                raise InputError(f"A `when` reads other observations than {networks[0].info.name}.")
    return parts


def _check_action_edits(networks: Sequence[HookedMesaPolicy], last: Sequence[Intervention]) -> None:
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
        hands_over = not _is_constant(each) and (is_switch or type(each.edit) is Replace)
        if driver.head.discrete and not hands_over:
            raise InputError(
                "A file can only hand a discrete action over to another network. Edit the logits, "
                f"at {list(driver.wiring.sites)[-1]}."
            )


def switching(
    driver: HookedMesaPolicy,
    inner: Sequence[Intervention],
    last: Sequence[Intervention],
    edited: Callable[[HookedMesaPolicy, list[Intervention]], HookedMesaPolicy],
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
    parts, versions = _shared_input([driver, *donors, *watched], whens), []
    for way in product((False, True), repeat=len(inside)):
        acting = [None, *(when for when, holds in zip(inside, way, strict=True) if holds)]
        versions.append(edited(driver, [each for each in inner if each.when in acting]))
    net = Switching(versions, whens, last, parts).to(driver.dtype)
    memories = [each.memory for each in (driver, *donors) if each.memory is not None]

    def first_state(rows: int) -> tuple[Tensor, ...]:
        own = leaves([memory.unpack(memory.start(rows)) for memory in memories])
        return (*own, torch.zeros(rows, 1)) if net.counts else tuple(own)

    # A network that is shown a part of the observation was trained with other wrappers.
    widest = next((p for p in (driver, *donors) if not isinstance(p.encoder, PartEncoder)), driver)
    distribution = driver.distribution
    if last or (isinstance(distribution, Gaussian) and distribution.branch is not None):
        distribution = None
    return HookedMesaPolicy(
        net,
        head=ActionHead("identity") if last and not driver.head.discrete else driver.head,
        encoder=parts[""] if "" in parts else DictEncoder(parts),
        initial_state=first_state if memories or net.counts else None,
        distribution=distribution,
        info=replace(driver.info, environment=widest.info.environment),
    )
