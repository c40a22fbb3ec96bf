"""Frames of episodes. A renderer without a display may abort or hang, so it runs in a fork."""

import base64
import faulthandler
import io
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from multiprocessing.connection import Connection
from typing import Any

import gymnasium
import numpy as np
import torch
from jaxtyping import Shaped
from PIL import Image, ImageOps

from hookedmesa.analyses.watch.playback import Playback
from hookedmesa.envs.gym_adapter import GymEnvironment
from hookedmesa.envs.protocol import Drawn, Environment
from hookedmesa.envs.simulators import Env
from hookedmesa.workers import default_jobs

FRAME_BOX, MUJOCO_PIXELS, QUALITY = (360, 300), 300, 60
# Of the processor's time, on average. A slower renderer gives fewer frames.
SECONDS_A_FRAME = 0.02
PATIENCE_SECONDS, MOST_FORKS = 15.0, 4
# JPEGs in base64, by step.
Frames = dict[int, str]
# How many frames each episode may have.
Wanted = Mapping[Playback, int]


def _jpeg(pixels: Shaped[np.ndarray, "height width ..."]) -> str:
    image, stream = Image.fromarray(np.asarray(pixels, np.uint8)).convert("RGB"), io.BytesIO()
    # A whole factor is several times as quick as any other.
    factor = math.ceil(max(image.width / FRAME_BOX[0], image.height / FRAME_BOX[1]))
    fitted = (
        image.reduce(factor)
        if factor > 1
        else ImageOps.contain(image, FRAME_BOX, Image.Resampling.BOX)
    )
    fitted.save(stream, "JPEG", quality=QUALITY, optimize=True)
    return base64.b64encode(stream.getvalue()).decode()


def _spread(steps: Sequence[int], count: int) -> list[int]:
    """Up to `count`, with the first and the last."""
    places = np.linspace(0, len(steps) - 1, min(count, len(steps))).round().astype(int)
    return [steps[place] for place in places]


def observed_frames(wanted: Wanted) -> list[Frames]:
    """From observations of any range, all on one scale of brightness."""
    every = [picture for each in wanted for picture in each.pictures.values()]
    low = min([0.0, *(float(each.min()) for each in every)])
    scale = 255 / (max([0.0, *(float(each.max()) for each in every)]) - low or 1.0)
    return [
        {n: _jpeg((each.pictures[n] - low) * scale) for n in _spread([*each.pictures], count)}
        for each, count in wanted.items()
    ]


def within(episodes: Sequence[Frames], most_bytes: int) -> list[Frames]:
    """With frames left out evenly, until they fit."""
    size = sum(len(frame) for frames in episodes for frame in frames.values())
    if size <= most_bytes:
        return list(episodes)
    kept = [_spread([*own], int(len(own) * most_bytes / size)) for own in episodes]
    fewer = [{n: own[n] for n in steps} for own, steps in zip(episodes, kept, strict=True)]
    return within(fewer, most_bytes)


def _offscreen(env: Env) -> Env:
    task: Any = env.unwrapped
    task.render_mode = "rgb_array"
    if hasattr(task, "mujoco_renderer"):
        # Without a graphics card, shadows and reflections take nine tenths of the time.
        task.mujoco_renderer.width = task.mujoco_renderer.height = MUJOCO_PIXELS
        task.model.vis.quality.offsamples = 0
        task.model.light_castshadow[:] = task.model.mat_reflectance[:] = 0
        # From the default camera, a walker soon leaves the picture.
        cameras = [task.model.camera(number).name for number in range(task.model.ncam)]
        if task.mujoco_renderer.camera_id == -1 and "track" in cameras:
            task.mujoco_renderer.camera_id = cameras.index("track")
    return env


def _render(env: Env, playback: Playback, count: int) -> Frames:
    space, steps = env.action_space, playback.length
    rewards, spent, wanted = [], 0.0, set(_spread(range(steps + 1), count))
    env.reset(seed=playback.seed)
    frames = {0: _jpeg(np.asarray(env.unwrapped.render()))}
    for number, row in enumerate(playback.rows["action"][:steps], start=1):
        action = row.astype(space.dtype).reshape(space.shape or ())
        sent = action.item() if isinstance(space, gymnasium.spaces.Discrete) else action
        rewards.append(float(env.step(sent)[1]))
        in_time = spent <= SECONDS_A_FRAME * count * (0.1 + number / steps)
        if number == steps or (number in wanted and in_time):
            began = time.process_time()
            frames[number] = _jpeg(np.asarray(env.unwrapped.render()))
            spent += time.process_time() - began
    if not np.allclose(rewards, playback.line("reward")):
        raise RuntimeError("the episode went differently when it was rendered")
    return frames


def _isolate() -> None:
    """A fork says nothing and opens no window. It would wait for ever for torch's threads."""
    torch.set_num_threads(1)
    faulthandler.disable()
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    sys.stdout = sys.stderr = io.StringIO()
    os.environ.update(SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy")
    if sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")


def _rendered(source: GymEnvironment, wanted: Wanted) -> list[Frames] | str:
    # A MuJoCo renderer that is collected blanks the next one's frames, so all are kept.
    episodes, used, is_reused = [], list[Env](), False
    try:
        for playback, count in wanted.items():
            if not is_reused:
                used.append(source.factory())
            env = used[-1]
            # It is slow to make, and a known task forgets everything at a seeded reset.
            is_reused = source.copies_rows and hasattr(env.unwrapped, "mujoco_renderer")
            with nullcontext() if is_reused else env:
                if "rgb_array" not in env.unwrapped.metadata.get("render_modes", ()):
                    return "it has no rgb_array mode"
                episodes.append(_render(_offscreen(env), playback, count))
    # It is anyone's renderer.
    except Exception as error:
        return str(error).partition("\n")[0][:160].rstrip(".") or type(error).__name__
    return episodes


@contextmanager
def _forked(env: GymEnvironment, wanted: Wanted) -> Iterator[Connection]:
    """A fork has the user's environment as it is, whether or not it can be pickled or imported."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)

    def work() -> None:
        # Held open here, it would keep this process waiting for a parent that has died.
        ours.close()
        _isolate()
        theirs.send(_rendered(env, wanted))

    child = context.Process(target=work, daemon=True)
    child.start()
    theirs.close()
    try:
        yield ours
    finally:
        child.kill()
        child.join()
        ours.close()


def render(env: Environment, wanted: Wanted, replay_seconds: float) -> list[Frames] | str:
    """Each episode's frames, or the reason why there are none."""
    if isinstance(env, Drawn):
        return [{} for _ in wanted]
    if not isinstance(env, GymEnvironment):
        return "it is not a Gymnasium environment"
    if not env.repeats:
        return "it does not repeat"
    if "fork" not in multiprocessing.get_all_start_methods():
        return "rendering needs Linux or macOS"
    # Copies of a user's own simulator may not be able to run side by side.
    forks = min(default_jobs(), MOST_FORKS, len(wanted)) if env.copies_rows else 1
    parts = [dict([*wanted.items()][number::forks]) for number in range(forks)]
    rendering = SECONDS_A_FRAME * sum(wanted.values())
    deadline = time.monotonic() + PATIENCE_SECONDS + 2 * (replay_seconds + rendering)
    films: dict[Playback, Frames] = {}
    with ExitStack() as stack:
        for part, pipe in [(part, stack.enter_context(_forked(env, part))) for part in parts]:
            try:
                is_done = pipe.poll(max(0, deadline - time.monotonic()))
                frames = pipe.recv() if is_done else "its renderer took too long"
            except EOFError:
                return "its renderer crashed"
            if isinstance(frames, str):
                return frames
            films.update(zip(part, frames, strict=True))
    return [films[each] for each in wanted]
