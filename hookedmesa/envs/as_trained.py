"""The environment that a policy's side files record, with the user's options laid over it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hookedmesa.envs.gym_adapter import GymEnvironment
from hookedmesa.envs.ids import NO_VELOCITY, task_of, without_simulator
from hookedmesa.envs.narrowing import columns_of, narrowed, widest
from hookedmesa.envs.recipe import HIDE_VELOCITY, Recipe
from hookedmesa.envs.wrappers.table import Wrapping, recorded_wrapping, short_name
from hookedmesa.errors import InputError, option, printable
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.info import EnvironmentRecord, PolicyInfo, WrapperRecord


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
        id: None to take the recorded one.
        kwargs: They go over the recorded ones.
        wrappers: Each takes the place of a recorded one of its name, or else follows them.
        keeps_recorded_wrappers: False if the user's are the only ones.
        frame_stack: None to take the recorded one.
    """

    id: str | None
    kwargs: Mapping[str, Any]
    wrappers: tuple[Wrapping, ...]
    keeps_recorded_wrappers: bool
    frame_stack: int | None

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

    def recipe(self, info: PolicyInfo, fallback_id: str) -> Recipe:
        """For this policy. `fallback_id` serves if neither it nor the user names one."""
        record = info.environment or EnvironmentRecord()
        if record.unreadable:
            raise InputError(
                f"In the side files of {info.name}, {' and '.join(record.unreadable)} could not be "
                f"understood. Write plain values there, {_by_hand()}."
            )
        name = self.id or _recorded_id(info) or fallback_id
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

    def first_id(self, infos: Sequence[PolicyInfo]) -> str | None:
        return self.id or next(filter(None, map(_recorded_id, infos)), None)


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


class AsTrained(GymEnvironment):
    """It runs only policies whose own records, under the same request, lead to it.

    Args:
        request: What the user said.
        name: The id for a policy that records none.
        infos: Those of the policies that are known so far.
        **settings: As for `GymEnvironment`.
    """

    def __init__(
        self, request: Request, name: str, infos: Sequence[PolicyInfo], **settings: Any
    ) -> None:
        self._request, self._id = request, name
        infos = infos or [PolicyInfo("A trial made without policies")]
        recipes = [request.recipe(info, name) for info in infos]
        self._planned = list(zip(map(_label, infos), recipes, strict=True))
        for info, recipe in zip(infos, recipes, strict=True):
            if widest([recipe, *recipes]) != widest(recipes):
                raise self._not_shared(info, recipe)
        super().__init__(widest(recipes), **settings)
        recorded = [info.environment for info in infos if info.environment]
        told = request.id is None or any(
            record.kwargs or record.wrappers or record.frame_stack != 1 or record.id != request.id
            for record in recorded
        )
        if told and recorded:
            self.notes = (self._origin(recorded[0]), *self.notes)

    def _origin(self, record: EnvironmentRecord) -> str:
        untouched = Request(None, {}, (), True, None)
        if self._request == untouched:
            return printable(f"The environment is {self.factory}, from the side files.")
        parts = [f"{key}={value!r}" for key, value in record.kwargs.items()]
        parts += [short_name(wrapper.name) for wrapper in record.wrappers]
        parts += [f"a stack of {record.frame_stack} frames"] * (record.frame_stack != 1)
        had = ", ".join([record.id or "no id", *parts])
        return printable(f"The environment is {self.factory}. The side files record {had}.")

    def _not_shared(self, info: PolicyInfo, own: Recipe) -> InputError:
        name, other = next(each for each in self._planned if each[1] != own)
        return InputError(
            f"{name} would run in {other}, and {_label(info)} in {own}. Policies are compared in "
            f"one environment. If one suits both, choose it with {_remedies(other, own)}."
        )

    def _explains_bounds(self, record: EnvironmentRecord) -> bool:
        return task_of(record.id or "") == task_of(self.name)

    def fit(self, policy: HookedMesaPolicy) -> HookedMesaPolicy:
        own, shape = self._request.recipe(policy.info, self._id), self.observation_space.shape
        if own == self.factory:
            return super().fit(policy)
        columns = columns_of(own, self.factory, shape)
        part = narrowed(policy, columns, shape[0]) if columns and shape else None
        if part is None:
            raise self._not_shared(policy.info, own)
        return super().fit(part)

    def remarks(self, policy: HookedMesaPolicy) -> list[str]:
        own = self._request.recipe(policy.info, self._id)
        part = f"{_label(policy.info)} is shown only the values that it gets in {own}."
        return [part] * (own != self.factory) + super().remarks(policy)
