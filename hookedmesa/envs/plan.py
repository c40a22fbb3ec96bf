"""The environment that a policy's side files record, with the user's options laid over it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from gymnasium import Space
from jaxtyping import Float, Shaped
from torch import Tensor, nn

from hookedmesa.envs.recipe import (
    HIDE_VELOCITY,
    NO_VELOCITY,
    EnvRecipe,
    Source,
    in_words,
    task_of,
    users_source,
    without_simulator,
)
from hookedmesa.envs.spaces import check_precision
from hookedmesa.envs.wrappers.baselines import TimeFeature
from hookedmesa.envs.wrappers.table import Wrap, Wrapping, known_wrapper, short_name, users_wrapping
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
class EnvRequest:
    """What the user said of the environment. Where that is None, the record is taken."""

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
        """Each of the user's takes the place of a recorded one of its name, or else follows."""
        found, users = [], list(self.wrappers)
        for record in recorded if self.keeps_recorded_wrappers else ():
            short, known = short_name(record.name), known_wrapper(record.name)
            wrapper = next((w for w in users if w.name == short or w.wrap == known), None)
            if wrapper is not None:
                users = [each for each in users if each is not wrapper]
            elif known is not None:
                wrapper = Wrapping(short, known)
            else:
                own = option("wrappers", f"MODULE:{printable(short)}")
                raise InputError(
                    f"{name} was trained behind the wrapper {record.name!r}, which is not a known "
                    f"one. Name its code with {own}, {_by_hand()}."
                )
            merged = wrapper.kwargs if wrapper.args else {**record.kwargs, **wrapper.kwargs}
            found.append(replace(wrapper, kwargs=merged))
        return found + users

    def recipe(self, info: PolicyInfo, fallback: Source) -> EnvRecipe:
        """For this policy. `fallback` serves if neither it nor the user names an environment."""
        if callable(self.source):
            frames = 1 if self.frame_stack is None else self.frame_stack
            return EnvRecipe.of(self.source, self.kwargs, self.wrappers, frames)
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
        wrappers = self._wrappers(info.name, recorded)
        frames = record.frame_stack if self.frame_stack is None else self.frame_stack
        return EnvRecipe.of(name, {**kwargs, **self.kwargs}, wrappers, frames)

    def first_source(self, infos: Sequence[PolicyInfo]) -> Source | None:
        return self.source or next(filter(None, map(_recorded_id, infos)), None)


def _label(info: PolicyInfo) -> str:
    # The Zoo gives every agent of one task the same name.
    return info.source or info.name


def _remedies(first: EnvRecipe, second: EnvRecipe) -> str:
    flags = {
        "source": option("env", "ID"),
        "kwargs": option("env_kwargs", "NAME=VALUE"),
        "wrappers": f"{option('wrappers', 'NAME')} or {option('wrappers', 'none')}",
        "frame_stack": option("frame_stack", "N"),
    }
    return " and ".join(flags[key] for key in flags if getattr(first, key) != getattr(second, key))


def _recorded(record: EnvironmentRecord) -> str:
    wrappers = [short_name(wrapper.name) for wrapper in record.wrappers]
    return ", ".join([record.id or "no id", *in_words(record.kwargs, wrappers, record.frame_stack)])


class Plan:
    """One environment for some policies, to which each one's own record and the request lead.

    `fallback` is the environment of a policy that records none.
    """

    def __init__(
        self, request: EnvRequest, fallback: Source, infos: Sequence[PolicyInfo] = ()
    ) -> None:
        self.request, self.fallback, self.infos = request, fallback, infos
        known = infos or [PolicyInfo("A trial made without policies")]
        self._wanted = [(_label(info), self._own(info)) for info in known]
        self.recipe = _widest([recipe for _, recipe in self._wanted])
        for info, (_, own) in zip(known, self._wanted, strict=True):
            if _widest([own, self.recipe]) != self.recipe:
                raise self._not_shared(info)

    def _own(self, info: PolicyInfo) -> EnvRecipe:
        return self.request.recipe(info, self.fallback)

    @property
    def notes(self) -> tuple[str, ...]:
        """What was run, unless the user's own words say it all."""
        source = self.request.source
        records = [info.environment for info in self.infos if info.environment]
        telling = [r for r in records if r != EnvironmentRecord(str(source))]
        if callable(source) or not telling:
            return ()
        if self.request == EnvRequest.of(None):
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
        if shape is None or len(shape) != 1 or _widest([own, self.recipe]) != self.recipe:
            raise self._not_shared(policy.info)
        encoder, columns = policy.encoder, _columns_of(own, self.recipe, shape[0])
        if isinstance(encoder, PartEncoder) and encoder.shape == shape:
            return policy
        if not isinstance(encoder, ObservationEncoder) or encoder.shape != (len(columns),):
            raise self._not_shared(policy.info)
        return policy.variant(
            encoder=PartEncoder(encoder, columns, shape[0]).to(policy.device),
            info=replace(policy.info, observation_space=None),
            _sites=policy.sites | {OBSERVATION: replace(policy.site(OBSERVATION), shape=shape)},
        )

    def remarks(self, info: PolicyInfo) -> list[str]:
        own = self._own(info)
        part = f"{_label(info)} is shown only the values that it gets in {own}."
        return [] if own == self.recipe else [part]


class PartEncoder(ObservationEncoder):
    """Gives some of an observation's values to a policy's own encoder."""

    def __init__(self, own: ObservationEncoder, columns: Sequence[int], width: int) -> None:
        super().__init__()
        self.own, self.precise, self.shape = own, own.precise, (width,)
        self.columns = nn.Buffer(torch.tensor(columns), persistent=False)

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


def _is_timed(recipe: EnvRecipe) -> bool:
    return bool(recipe.wrappers) and recipe.wrappers[-1].wrap is TimeFeature


def _widest(recipes: Sequence[EnvRecipe]) -> EnvRecipe:
    """The first, with the time feature and the deepest stack that any of them has.

    Those only add values, so policies that differ in them can share episodes, each on its own part.
    """
    first = recipes[0]
    timers = [recipe.wrappers[-1] for recipe in recipes if _is_timed(recipe)]
    wrappers = first.wrappers if _is_timed(first) else (*first.wrappers, *timers[:1])
    return replace(first, wrappers=wrappers, frame_stack=max(r.frame_stack for r in recipes))


def _columns_of(own: EnvRecipe, shared: EnvRecipe, width: int) -> list[int]:
    """Where `own`'s observation lies in `shared`'s, which is this wide."""
    frame = width // shared.frame_stack
    kept = frame - 1 if _is_timed(shared) and not _is_timed(own) else frame
    newest = range(shared.frame_stack - own.frame_stack, shared.frame_stack)
    return [index * frame + column for index in newest for column in range(kept)]
