"""The environment that a policy's side files record, with the user's options laid over it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from gymnasium import Space
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from hookedmesa.envs.hints import check_precision
from hookedmesa.envs.ids import NO_VELOCITY, task_of, without_simulator
from hookedmesa.envs.recipe import HIDE_VELOCITY, Recipe, Source, in_words, users_source
from hookedmesa.envs.wrappers.observations import TimeFeature
from hookedmesa.envs.wrappers.table import (
    Wrap,
    Wrapping,
    recorded_wrapping,
    short_name,
    users_wrapping,
)
from hookedmesa.errors import InputError, option, printable
from hookedmesa.policy.encoder import ObservationEncoder
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.info import EnvironmentRecord, PolicyInfo, WrapperRecord
from hookedmesa.policy.sites import OBSERVATION

_NO_WRAPPERS = "none"


def _by_hand() -> str:
    return f"or build the whole environment with {option('env', 'MODULE:FUNCTION')}"


def _recorded_id(info: PolicyInfo) -> str | None:
    name = info.environment and info.environment.id and without_simulator(info.environment.id)
    # Gymnasium would import the module, and its adapters for Gym take one as an argument.
    if name and (":" in name or name.startswith("GymV2")):
        raise InputError(
            f"{info.name} records the environment {name!r}, and no module that a file names is "
            f"imported. If you trust it, pass {option('env', printable(name))}."
        )
    return name or None


@dataclass(frozen=True)
class Request:
    """What the user said of the environment.

    Attributes:
        source: An id, or None to take the recorded one. With a function, no record is used.
        kwargs: They go over the recorded ones.
        wrappers: Each takes the place of a recorded one of its name, or else follows them.
        keeps_recorded_wrappers: False if the user's are the only ones.
        frame_stack: None to take the recorded one.
    """

    source: Source | None
    kwargs: Mapping[str, Any]
    wrappers: tuple[Wrapping, ...]
    keeps_recorded_wrappers: bool
    frame_stack: int | None

    @classmethod
    def of(
        cls,
        source: Source | None,
        kwargs: Mapping[str, Any] | None = None,
        wrappers: Sequence[str | Wrap] | None = None,
        frame_stack: int | None = None,
    ) -> Self:
        """It imports the code that the user names."""
        listed = [wrappers] if isinstance(wrappers, str) else wrappers or ()
        own = tuple(users_wrapping(each) for each in listed if each != _NO_WRAPPERS)
        keeps = _NO_WRAPPERS not in listed
        return cls(source and users_source(source), kwargs or {}, own, keeps, frame_stack)

    def _wrappers(self, name: str, recorded: Sequence[WrapperRecord]) -> list[Wrapping]:
        found, users = [], list(self.wrappers)
        for record in recorded if self.keeps_recorded_wrappers else ():
            short, known = short_name(record.name), recorded_wrapping(record)
            same = [w for w in users if w.name == short or (known and w.wrap == known.wrap)]
            wrapper = users.pop(users.index(same[0])) if same else known
            if wrapper is None:
                own = option("wrappers", f"MODULE:{printable(short)}")
                raise InputError(
                    f"{name} was trained behind the wrapper {record.name!r}, which is not a known "
                    f"one. Name its code with {own}, {_by_hand()}."
                )
            merged = wrapper.kwargs if wrapper.args else {**record.kwargs, **wrapper.kwargs}
            found.append(Wrapping(wrapper.name, wrapper.wrap, merged, wrapper.args))
        return found + users

    def recipe(self, info: PolicyInfo, fallback: Source) -> Recipe:
        """For this policy. `fallback` serves if neither it nor the user names an environment."""
        if callable(self.source):
            frames = 1 if self.frame_stack is None else self.frame_stack
            return Recipe.of(self.source, self.kwargs, self.wrappers, frames)
        record = info.environment or EnvironmentRecord()
        if record.unreadable:
            raise InputError(
                f"In the side files of {info.name}, {' and '.join(record.unreadable)} could not be "
                f"understood. Write plain values there, {_by_hand()}."
            )
        name = self.source or _recorded_id(info) or str(fallback)
        recorded = list(record.wrappers)
        if NO_VELOCITY.search(record.id or "") and not NO_VELOCITY.search(name):
            recorded.insert(0, WrapperRecord(HIDE_VELOCITY))
        # A window for each seed is of no use.
        kwargs = {k: v for k, v in record.kwargs.items() if (k, v) != ("render_mode", "human")}
        return Recipe.of(
            name,
            {**kwargs, **self.kwargs},
            self._wrappers(info.name, recorded),
            record.frame_stack if self.frame_stack is None else self.frame_stack,
        )

    def first_source(self, infos: Sequence[PolicyInfo]) -> Source | None:
        return self.source or next(filter(None, map(_recorded_id, infos)), None)


def _label(info: PolicyInfo) -> str:
    # The Zoo gives every agent of one task the same name.
    return info.source or info.name


def _remedies(first: Recipe, second: Recipe) -> str:
    differing = {
        option("env", "ID"): first.source != second.source,
        option("env_kwargs", "NAME=VALUE"): first.kwargs != second.kwargs,
        f"{option('wrappers', 'NAME')} ({option('wrappers', 'none')} drops the recorded ones)": (
            first.wrappers != second.wrappers
        ),
        option("frame_stack", "N"): first.frame_stack != second.frame_stack,
    }
    return " and ".join(flag for flag, differs in differing.items() if differs)


def _recorded(record: EnvironmentRecord) -> str:
    wrappers = [short_name(wrapper.name) for wrapper in record.wrappers]
    return ", ".join([record.id or "no id", *in_words(record.kwargs, wrappers, record.frame_stack)])


class Plan:
    """One environment for some policies, to which each one's own record and the request lead.

    Args:
        request: What the user said.
        fallback: The environment of a policy that records none.
        infos: Those of the policies, if they are known yet.
    """

    def __init__(
        self, request: Request, fallback: Source, infos: Sequence[PolicyInfo] = ()
    ) -> None:
        self.request, self.fallback, self.infos = request, fallback, infos
        known = infos or [PolicyInfo("A trial made without policies")]
        self._wanted = [(_label(info), self._own(info)) for info in known]
        self.recipe = _widest([recipe for _, recipe in self._wanted])
        for info, (_, own) in zip(known, self._wanted, strict=True):
            if _widest([own, self.recipe]) != self.recipe:
                raise self._not_shared(info)

    def _own(self, info: PolicyInfo) -> Recipe:
        return self.request.recipe(info, self.fallback)

    @property
    def notes(self) -> tuple[str, ...]:
        """What was run, unless the user's own words say it all."""
        source = self.request.source
        records = [info.environment for info in self.infos if info.environment]
        telling = [r for r in records if r != EnvironmentRecord(str(source))]
        if callable(source) or not telling:
            return ()
        if self.request == Request.of(None):
            return (printable(f"The environment is {self.recipe}, from the side files."),)
        had = "; ".join(dict.fromkeys(map(_recorded, telling)))
        return (printable(f"The environment is {self.recipe}. The side files record {had}."),)

    def _not_shared(self, info: PolicyInfo) -> InputError:
        own = self._own(info)
        name, other = next(each for each in self._wanted if each[1] != own)
        return InputError(
            f"{name} would run in {other}, and {_label(info)} in {own}. Policies are compared in "
            f"one environment. If one suits both, choose it with {_remedies(other, own)}."
        )

    def explains_bounds(self, info: PolicyInfo, name: str) -> bool:
        """Whether a record shows that a policy's other bounds are only an older version's."""
        record = info.environment
        if record is None or (record.wrappers and callable(self.request.source)):
            return False
        return task_of(record.id or "") == task_of(name)

    def admitted(self, policy: HookedMesaPolicy, space: Space[Any]) -> HookedMesaPolicy:
        """`policy`, taking its own part of these observations. Raises if it has none."""
        own, shape = self._own(policy.info), space.shape
        check_precision(policy, space)
        if own == self.recipe:
            return policy
        columns = _columns_of(own, self.recipe, shape)
        part = _narrowed(policy, columns, shape[0]) if columns and shape else None
        if part is None:
            raise self._not_shared(policy.info)
        return part

    def remarks(self, info: PolicyInfo) -> list[str]:
        own = self._own(info)
        part = f"{_label(info)} is shown only the values that it gets in {own}."
        return [] if own == self.recipe else [part]


class PartEncoder(ObservationEncoder):
    """Gives some of an observation's values to a policy's own encoder."""

    columns: Int[Tensor, " column"]

    def __init__(self, own: ObservationEncoder, columns: Sequence[int], width: int) -> None:
        super().__init__()
        self.own, self.precise, self.shape = own, own.precise, (width,)
        self.register_buffer("columns", torch.tensor(columns), persistent=False)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.own.input_shape

    def forward(
        self, obs: Shaped[Tensor, "row ..."], dtype: torch.dtype
    ) -> Shaped[Tensor, "row part"]:
        return self.own.forward(obs[..., self.columns], dtype)

    def statistics(self) -> tuple[Float[Tensor, "..."], Float[Tensor, "..."]]:
        return self.own.statistics()

    def __str__(self) -> str:
        return str(self.own)


def _is_timed(recipe: Recipe) -> bool:
    return bool(recipe.wrappers) and recipe.wrappers[-1].wrap is TimeFeature


def _widest(recipes: Sequence[Recipe]) -> Recipe:
    """The first, with the time feature and the deepest stack that any of them has.

    Those only add values, so policies that differ in them can share episodes, each on its own part.
    """
    first = recipes[0]
    timers = [recipe.wrappers[-1] for recipe in recipes if _is_timed(recipe)]
    wrappers = first.wrappers if _is_timed(first) else (*first.wrappers, *timers[:1])
    return replace(first, wrappers=wrappers, frame_stack=max(r.frame_stack for r in recipes))


def _columns_of(own: Recipe, shared: Recipe, shape: tuple[int, ...] | None) -> list[int] | None:
    """Where `own`'s observation lies in `shared`'s, which has this shape. None if it does not."""
    if shape is None or len(shape) != 1 or _widest([own, shared]) != shared:
        return None
    frame = shape[0] // shared.frame_stack
    kept = frame - (_is_timed(shared) and not _is_timed(own))
    newest = range(shared.frame_stack - own.frame_stack, shared.frame_stack)
    return [index * frame + column for index in newest for column in range(kept)]


def _narrowed(policy: HookedMesaPolicy, columns: list[int], width: int) -> HookedMesaPolicy | None:
    """`policy` as one that takes `width` values. None unless it takes as many as `columns`."""
    own = policy.encoder
    if isinstance(own, PartEncoder) and own.shape == (width,):
        return policy
    if not isinstance(own, ObservationEncoder) or own.shape != (len(columns),):
        return None
    site = replace(policy.site(OBSERVATION), shape=(width,))
    return policy.variant(
        encoder=PartEncoder(own, columns, width).to(policy.device),
        info=replace(policy.info, observation_space=None),
        _sites=policy.sites | {OBSERVATION: site},
    )
