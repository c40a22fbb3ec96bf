"""Atari's preprocessing as Stable-Baselines3 does it, in episodes that are whole games."""

from typing import Any

import gymnasium
import numpy as np

from hookedmesa.envs.simulators import Env, Stepped
from hookedmesa.envs.wrappers.baselines import MAX_SKIP, EpisodeWrapper, FrameSkip
from hookedmesa.errors import check_count

MAX_SIDE = 1024
_NOOP, _FIRE = 0, 1


class StickyActions(EpisodeWrapper):
    """Now and then, the last action is taken again."""

    def __init__(self, env: Env, action_repeat_probability: float) -> None:
        super().__init__(env)
        self._chance = action_repeat_probability

    def _begin(self, seed: int | None) -> None:
        self._held = _NOOP

    def _sent(self, action: Any) -> Any:
        self._held = self._held if self.np_random.random() < self._chance else action
        return self._held


class FireStart(EpisodeWrapper):
    """Plays a few actions before the agent sees anything."""

    def _moves(self) -> list[int]:
        # Some games wait for FIRE, and some for the action after it.
        return [_FIRE, _FIRE + 1]

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        for move in self._moves():
            obs, _, terminated, truncated, info = self.env.step(move)
            if terminated or truncated:
                obs, info = self.env.reset(**kwargs)
        return obs, info


class NoopStart(FireStart):
    """Those actions are a random number that do nothing."""

    def __init__(self, env: Env, noop_max: int = 30) -> None:
        super().__init__(env)
        check_count("noop_max", noop_max, 1, MAX_SKIP)
        self._most = noop_max

    def _moves(self) -> list[int]:
        return [_NOOP] * int(self.unwrapped.np_random.integers(1, self._most + 1))


class EndsAtLostLife(EpisodeWrapper):
    """As EpisodicLifeEnv: after a lost life, a reset is only a step that does nothing."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.was_real_done = True

    def step(self, action: Any) -> Stepped:
        lives = _lives(self)
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.was_real_done = terminated or truncated
        # Some games go on for a few frames with no life left.
        return obs, reward, terminated or 0 < _lives(self) < lives, truncated, info

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        if not self.was_real_done:
            obs, _, terminated, truncated, info = self.env.step(_NOOP)
            if not (terminated or truncated):
                return obs, info
        return self.env.reset(**kwargs)


def _lives(env: Env) -> int:
    return int(env.get_wrapper_attr("ale").lives())


class _Score(EpisodeWrapper):
    """Counts the points of a game, also those of the steps that a reset plays."""

    game_score, game_ended = 0.0, False

    def step(self, action: Any) -> Stepped:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if not self.game_ended:
            self.game_score += float(reward)
            self.game_ended = terminated or truncated
        return obs, reward, terminated, truncated, info


class _WholeGame(EpisodeWrapper):
    """Resets at a lost life, as training does, and goes on. That serves, and empties a stack."""

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.set_wrapper_attr("was_real_done", True)
        first = self.env.reset(**kwargs)
        self.set_wrapper_attr("game_ended", False)
        return first

    def step(self, action: Any) -> Stepped:
        lives, read = _lives(self), self.get_wrapper_attr
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated and not truncated and not read("game_ended") and _lives(self) < lives:
            before = read("game_score")
            obs, _ = self.env.reset()
            reward, terminated = float(reward) + read("game_score") - before, read("game_ended")
        return obs, reward, terminated, truncated, info


def as_whole_games(env: Env) -> Env:
    """An episode is a whole game and its return the score, whoever's wrappers `env` has."""
    top = outer = gymnasium.Wrapper[Any, Any, Any, Any](env)
    ends_early = False
    while isinstance(wrapper := outer.env, gymnasium.Wrapper):
        if type(wrapper).__name__ == "ClipRewardEnv":
            outer.env = wrapper.env
            continue
        if isinstance(wrapper, gymnasium.wrappers.AtariPreprocessing):
            wrapper.terminal_on_life_loss = False
        # Each framework has its own copy of EpisodicLifeEnv, and all keep this attribute.
        if "was_real_done" in vars(wrapper):
            wrapper.env, ends_early = _Score(wrapper.env), True
        outer = wrapper
    return _WholeGame(top.env) if ends_early else top.env


class MaxAndSkip(FrameSkip):
    """Sprites flicker, so the last two frames are merged."""

    def _shown(self, frames: list[Any]) -> Any:
        return np.maximum(frames[-1], frames[-2:][0])


def small_and_grey(env: Env, width: int = 84, height: int = 84) -> Env:
    import cv2

    for side in (width, height):
        check_count("The screen size", side, 1, MAX_SIDE)

    def shrink(frame: Any) -> Any:
        grey = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)
        return cv2.resize(grey, (width, height), interpolation=cv2.INTER_AREA)[..., None]

    screen = gymnasium.spaces.Box(0, 255, (height, width, 1), np.uint8)
    return gymnasium.wrappers.TransformObservation(env, shrink, screen)


def atari(
    env: Env,
    noop_max: int = 30,
    frame_skip: int = 4,
    screen_size: int = 84,
    terminal_on_life_loss: bool = True,
    clip_reward: bool = False,
    action_repeat_probability: float = 0.0,
) -> Env:
    """AtariWrapper, apart from `clip_reward`."""
    meanings = env.get_wrapper_attr("get_action_meanings")()
    if action_repeat_probability:
        env = StickyActions(env, action_repeat_probability)
    env = NoopStart(env, noop_max) if noop_max else env
    env = MaxAndSkip(env, frame_skip)
    env = EndsAtLostLife(env) if terminal_on_life_loss else env
    env = FireStart(env) if "FIRE" in meanings else env
    return small_and_grey(env, screen_size, screen_size)
