"""A site, an edit, a donor, and when to act."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from hookedmesa.errors import InputError
from hookedmesa.interventions.donors import Constant, Donor, Live, OwnEpisodes, as_agent
from hookedmesa.interventions.edits import Edit, Replace, UnitEdit
from hookedmesa.policy.controllers import Composite, Controller
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.hooks import HookPoint
from hookedmesa.policy.info import PolicyInfo
from hookedmesa.policy.sites import Site
from hookedmesa.policy.step import Step

Condition = Callable[[Step], bool | Bool[Tensor, " row"] | Bool[np.ndarray, " row"]]
Decider = Callable[[Step], Bool[Tensor, " row"]]


class JointCondition(ABC):
    """A `when` that a sweep decides in one call with its neighbours of the same class."""

    @classmethod
    @abstractmethod
    def together(cls, conditions: Sequence[Self], step: Step, own: Int[Tensor, " row"]) -> Decider:
        """For the rows of this step, now and later. Each has its `own` of the conditions."""

    def __call__(self, step: Step) -> Bool[Tensor, " row"]:
        return self.together([self], step, torch.zeros_like(step.rows))(step)


@dataclass(frozen=True)
class Intervention:
    """During a rollout: site <- edit(site, donor(site, step)). The default zeroes the site.

    Args:
        site: A hook point's name.
        edit: Any function of (value, donated).
        donor: Any function of (site, step).
        when: A function of the step that gives true or false, for all rows or for each. By
            default it acts at every step.

    Example:
        >>> forget = Intervention("memory", when=lambda step: step.number == 3)
    """

    site: str
    edit: Edit = field(default_factory=Replace)
    donor: Donor = field(default_factory=Constant)
    when: Condition | None = None

    @property
    def replaces_all(self) -> bool:
        """Whether nothing of the recipient's own value is left where it acts."""
        return type(self.edit) is Replace and self.edit.units is None

    def chosen_rows(self, step: Step) -> bool | Int[Tensor, " chosen"]:
        """Those on which it acts at this step: all, none, or some."""
        answer = True if self.when is None else self.when(step)
        if isinstance(answer, bool):
            return answer
        chosen = torch.as_tensor(answer if answer is not None else 0.0, device=step.rows.device)
        if chosen.dtype != torch.bool or chosen.shape not in ((), step.rows.shape):
            raise InputError(
                f"`when` at {self.site} must give true or false, for all {len(step.rows)} rows or "
                f"for each, not {type(answer).__name__} of {chosen.dtype}, {tuple(chosen.shape)}."
            )
        if not chosen.ndim:
            return bool(chosen)
        rows = chosen.nonzero()[:, 0]
        return rows if 0 < len(rows) < len(chosen) else bool(len(rows))

    def apply(
        self, site: Site, value: Shaped[Tensor, "row ..."], donated: Shaped[Tensor, "row ..."]
    ) -> Shaped[Tensor, "row ..."]:
        if not isinstance(self.edit, UnitEdit):
            given = value.clone()
            return HookPoint(site.name).checked(self.edit(given, donated.clone()), given)
        if site.unit_axis == -1 and site.shape:
            return self.edit(value, donated)
        if not site.shape:
            return self.edit(value[:, None], donated[:, None])[:, 0]
        last = (part.movedim(site.unit_axis, -1) for part in (value, donated))
        return self.edit(*last).movedim(-1, site.unit_axis)


def as_site_rows(
    donated: Shaped[Tensor, "..."], site: Site, rows: int
) -> Shaped[Tensor, "row ..."]:
    """A donor's number, vector of units, single value or rows, as rows of the site."""
    shape = (rows, *site.shape)
    if not isinstance(donated, Tensor):
        raise InputError(
            f"The donor for {site.name} gave a {type(donated).__name__}, not a tensor."
        )
    if donated.shape == shape:
        return donated
    if site.shape and donated.shape == (site.units,):
        donated = donated.reshape(-1, *[1] * (-site.unit_axis - 1))
    elif donated.shape not in ((), site.shape):
        raise InputError(
            f"The donor gave shape {tuple(donated.shape)}, but {site.name} has {shape}."
        )
    return donated.expand(shape)


@dataclass(frozen=True, eq=False)
class Intervened(Composite):
    """An agent together with interventions. It is an agent too, so it can be run and compared.

    Args:
        policy: The one that drives. Any agent has the sites `input.obs` and `action`.
        interventions: Applied in every episode, before any that a rollout adds.
        name: What results call it.

    Example:
        >>> from hookedmesa import Live
        >>> damp = Live(lambda obs: -obs[2:])
        >>> hand_over = Intervention("action", donor=damp, when=lambda step: step.obs[:, 0] > 0.9)
        >>> Intervened(lambda obs: obs[2:], [hand_over], "swing, then damp").info.name
        'swing, then damp'
    """

    policy: Any
    interventions: Sequence[Intervention]
    name: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "policy", as_agent(self.policy))
        object.__setattr__(self, "interventions", list(self.interventions))

    @property
    def info(self) -> PolicyInfo:
        own: PolicyInfo = self.policy.info
        return replace(own, name=self.name, format="policy with interventions", sha256=None)


Agent = HookedMesaPolicy | Controller | Intervened


def unwrapped(agent: Agent) -> tuple[HookedMesaPolicy | Controller, list[Intervention]]:
    """The network or the controller that drives, and all the interventions on it."""
    if not isinstance(agent, Intervened):
        return agent, []
    driver, inner = unwrapped(agent.policy)
    return driver, [*inner, *agent.interventions]


def network_of(agent: Agent) -> HookedMesaPolicy | None:
    driver = unwrapped(agent)[0]
    return driver if isinstance(driver, HookedMesaPolicy) else None


def members(agent: Agent) -> list[HookedMesaPolicy | Controller]:
    """Every network and controller that has a part in its actions, the driver first."""
    driver, interventions = unwrapped(agent)
    donors = (each.donor for each in interventions)
    others = (members(each.policy) for each in donors if isinstance(each, Live | OwnEpisodes))
    return list(dict.fromkeys([driver, *(member for own in others for member in own)]))


def weights_in(agents: Sequence[Agent]) -> int:
    networks = {m for agent in agents for m in members(agent) if isinstance(m, HookedMesaPolicy)}
    return sum(weight.numel() for each in networks for weight in each.net.parameters())
