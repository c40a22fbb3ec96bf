"""Finding a wrapper by its name. A name from a file is only ever looked up here."""

import ast
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

from gymnasium import wrappers

from hookedmesa import user_code
from hookedmesa.envs.simulators import Env
from hookedmesa.envs.wrappers import atari, baselines
from hookedmesa.errors import InputError, check_count, unknown_name

Wrap = Callable[..., Env]


def _resized(env: Env, shape: int | list[int]) -> Env:
    height, width = (shape, shape) if isinstance(shape, int) else shape
    check_count("The image size", max(height, width), 1, atari.MAX_SIDE)
    return wrappers.ResizeObservation(env, (height, width))


def _stacked_on_new_axis(env: Env, stack_size: int, padding_type: str = "reset") -> Env:
    check_count("The frame stack", stack_size, 1, baselines.MAX_FRAMES)
    return wrappers.FrameStackObservation(env, stack_size, padding_type=padding_type)


def left_out(env: Env, **_: Any) -> Env:
    """It only logs, or shapes what training sees of rewards."""
    return env


@dataclass(frozen=True)
class _MiniGrid:
    name: str

    def __call__(self, env: Env, *args: Any, **kwargs: Any) -> Env:
        wrapped: Env = resolve_name(f"minigrid.wrappers:{self.name}")(env, *args, **kwargs)
        return wrapped


_BASELINES: dict[str, Wrap] = {
    "AtariWrapper": atari.atari,
    "NoopResetEnv": atari.NoopStart,
    "FireResetEnv": atari.FireStart,
    "MaxAndSkipEnv": atari.MaxAndSkip,
    "StickyActionEnv": atari.StickyActions,
    "WarpFrame": atari.small_and_grey,
    "VecFrameStack": baselines.FrameStack,
    "TimeFeatureWrapper": baselines.TimeFeature,
    "HistoryWrapper": baselines.History,
    "HistoryWrapperObsDict": baselines.History,
    "MaskVelocityWrapper": baselines.without_velocities,
    "FrameSkip": baselines.FrameSkip,
    "ActionSmoothingWrapper": baselines.ActionSmoothing,
    "ActionNoiseWrapper": baselines.ActionNoise,
    "TruncatedOnSuccessWrapper": baselines.EndOnSuccess,
    "DoneOnSuccessWrapper": baselines.EndOnSuccess,
    "YAMLCompatResizeObservation": _resized,
    "EpisodicLifeEnv": atari.EndsAtLostLife,
    **dict.fromkeys(("ClipRewardEnv", "DelayedRewardWrapper"), left_out),
    **dict.fromkeys(("Monitor", "VecMonitor", "VecCheckNan"), left_out),
}
_GYMNASIUM_OWN = (
    "AtariPreprocessing ClipAction FilterObservation FlattenObservation GrayscaleObservation "
    "RescaleAction RescaleObservation StickyAction TimeAwareObservation TimeLimit"
)
_GYMNASIUM: dict[str, Wrap] = {
    **{name: getattr(wrappers, name) for name in _GYMNASIUM_OWN.split()},
    "GrayScaleObservation": wrappers.GrayscaleObservation,
    "ResizeObservation": _resized,
    "FrameStackObservation": _stacked_on_new_axis,
    **dict.fromkeys(("ClipReward", "NormalizeReward", "RecordEpisodeStatistics"), left_out),
}
_MINIGRID_OWN = (
    "DictObservationSpaceWrapper FlatObsWrapper FullyObsWrapper ImgObsWrapper "
    "OneHotPartialObsWrapper RGBImgObsWrapper RGBImgPartialObsWrapper ViewSizeWrapper"
)
_MINIGRID: dict[str, Wrap] = {name: _MiniGrid(name) for name in _MINIGRID_OWN.split()}
_BY_NAME = _BASELINES | _GYMNASIUM | _MINIGRID
# A class of the same name from anywhere else may do anything. `utils` is the early Zoo's package.
_BY_MODULE = {
    **dict.fromkeys(("stable_baselines3.common", "sb3_contrib.common"), _BASELINES),
    **dict.fromkeys(("rl_zoo3.wrappers", "utils.wrappers"), _BASELINES),
    **dict.fromkeys(("gymnasium.wrappers", "gym.wrappers"), _GYMNASIUM),
    **dict.fromkeys(("minigrid.wrappers", "gym_minigrid.wrappers"), _MINIGRID),
}
_ONLY_IN_TRAINING = (
    (atari.atari, "clip_reward"),
    (wrappers.AtariPreprocessing, "terminal_on_life_loss"),
)


def known_wrapper(dotted: str) -> Wrap | None:
    *module, name = dotted.split(".")
    return (_BY_MODULE.get(".".join(module[:2]), {}) if module else _BY_NAME).get(name)


def short_name(dotted: str) -> str:
    return dotted.replace(":", ".").rpartition(".")[2]


@dataclass(frozen=True, eq=False)
class Wrapping:
    """A wrapper with its arguments. Two are equal if they do the same."""

    name: str
    wrap: Wrap
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    args: tuple[Any, ...] = ()

    def __call__(self, env: Env) -> Env:
        return self.wrap(env, *self.args, **self.kwargs)

    def _arguments(self) -> str:
        with user_code.running(f"The wrapper {self}"):
            bound = inspect.signature(self.wrap).bind(None, *self.args, **self.kwargs)
        bound.apply_defaults()
        given = bound.arguments.items()
        return repr([(k, v) for k, v in given if (self.wrap, k) not in _ONLY_IN_TRAINING])

    def __eq__(self, other: object) -> bool:
        same = isinstance(other, Wrapping) and self.wrap == other.wrap
        return same and self._arguments() == other._arguments()  # type: ignore[attr-defined]

    def __str__(self) -> str:
        given = [*map(repr, self.args), *(f"{key}={v!r}" for key, v in self.kwargs.items())]
        return f"{self.name}({', '.join(given)})" if given else self.name


def users_wrapping(given: "str | Wrap") -> Wrapping:
    """From a function of an environment, or text: `Name`, `Name(a=1)` or `module:callable(a=1)`."""
    if isinstance(given, Wrapping):
        return given
    if callable(given):
        return Wrapping(getattr(getattr(given, "func", given), "__name__", "wrapper"), given)
    name, bracket, rest = (part.strip() for part in given.partition("("))
    try:
        call: Any = ast.parse(f"f({rest if bracket else ')'}", mode="eval").body
        args = tuple(map(ast.literal_eval, call.args))
        kwargs = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
    except (SyntaxError, ValueError, TypeError, AttributeError):
        raise InputError(
            f"{given!r} is not one wrapper with plain arguments, such as FrameSkip(skip=2)."
        ) from None
    wrap = user_code.resolve(name) if ":" in name else known_wrapper(name)
    if wrap is None:
        unknown = unknown_name("wrapper", name, sorted(_BY_NAME))
        raise InputError(f"{unknown} Name any other as module:callable.")
    return Wrapping(short_name(name), wrap, kwargs, args)
