"""Frames of episodes. A renderer without a display may abort or hang, so it runs in a fork."""

import base64
import faulthandler
import io
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from jaxtyping import Shaped
from PIL import Image, ImageOps

from hookedmesa.analyses.watch.playback import Playback
from hookedmesa.envs.simulators import Env, Factory

FRAME_BOX, MUJOCO_PIXELS = (360, 300), 300
MOST_FRAMES = 100
# Of the processor's time for one episode. A slow renderer gives fewer frames.
RENDER_SECONDS = 3.0
PATIENCE_SECONDS = 15.0
# JPEGs in base64, by step.
Frames = dict[int, str]


def _jpeg(pixels: Shaped[np.ndarray, "height width ..."]) -> str:
    image, stream = Image.fromarray(np.asarray(pixels, np.uint8)), io.BytesIO()
    ImageOps.contain(image.convert("RGB"), FRAME_BOX, Image.Resampling.BOX).save(stream, "JPEG")
    return base64.b64encode(stream.getvalue()).decode()


def observed_frames(episodes: Sequence[Mapping[int, Shaped[np.ndarray, "..."]]]) -> list[Frames]:
    """From observations of any range, all on one scale of brightness."""
    every = [picture for pictures in episodes for picture in pictures.values()]
    low = min([0.0, *(float(each.min()) for each in every)])
    span = max([0.0, *(float(each.max()) for each in every)]) - low or 1.0
    return [{n: _jpeg((p - low) * (255 / span)) for n, p in own.items()} for own in episodes]


def within(episodes: Sequence[Frames], most_bytes: int) -> list[Frames]:
    """With frames left out evenly, until they fit."""
    size = sum(len(frame) for frames in episodes for frame in frames.values())
    if size <= most_bytes:
        return list(episodes)
    halved = [{step: frames[step] for step in sorted(frames)[::2]} for frames in episodes]
    return within(halved, most_bytes) if halved != episodes else [{} for _ in episodes]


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


def _render(env: Env, seed: int, playback: Playback, stride: int) -> Frames:
    space, steps = env.action_space, playback.length
    rewards, spent = [], 0.0
    env.reset(seed=seed)
    frames = {0: _jpeg(np.asarray(env.unwrapped.render()))}
    for number, row in enumerate(playback.rows["action"][:steps], start=1):
        action = row.astype(space.dtype).reshape(space.shape or ())
        sent = action.item() if isinstance(space, gymnasium.spaces.Discrete) else action
        rewards.append(float(env.step(sent)[1]))
        in_time = spent <= RENDER_SECONDS * (0.1 + number / steps)
        if number == steps or (number % stride == 0 and in_time):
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


def _rendered(factory: Factory, seed: int, playbacks: Sequence[Playback]) -> list[Frames] | str:
    stride = math.ceil(max(each.length for each in playbacks) / MOST_FRAMES)
    # A MuJoCo renderer that is collected blanks the next one's frames, so all are kept.
    episodes, used = [], []
    try:
        for playback in playbacks:
            with factory() as env:
                if "rgb_array" not in env.unwrapped.metadata.get("render_modes", ()):
                    return "it has no rgb_array mode"
                used.append(env)
                episodes.append(_render(_offscreen(env), seed, playback, stride))
    # It is anyone's renderer.
    except Exception as error:
        return str(error).partition("\n")[0][:160].rstrip(".") or type(error).__name__
    return episodes


def render(
    factory: Factory, seed: int, playbacks: Sequence[Playback], replay_seconds: float
) -> list[Frames] | str:
    """Each episode's frames, or the reason why there are none."""
    if "fork" not in multiprocessing.get_all_start_methods():
        return "rendering needs Linux or macOS"
    # A fork has the user's environment as it is, whether or not it can be pickled or imported.
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)

    def work() -> None:
        # Held open here, it would keep this process waiting for a parent that has died.
        ours.close()
        _isolate()
        theirs.send(_rendered(factory, seed, playbacks))

    child = context.Process(target=work, daemon=True)
    child.start()
    theirs.close()
    try:
        is_done = ours.poll(PATIENCE_SECONDS + 2 * replay_seconds)
        return ours.recv() if is_done else "its renderer took too long"
    except EOFError:
        return "its renderer crashed"
    finally:
        child.kill()
        child.join()
        ours.close()
