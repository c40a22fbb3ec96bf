"""Frames of episodes. A renderer without a display may abort or hang, so it runs in a fork."""

import base64
import faulthandler
import io
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from jaxtyping import Float, Shaped
from PIL import Image, ImageOps

from hookedmesa.envs.simulators import Env, Factory

FRAME_BOX, MUJOCO_PIXELS = (360, 300), 300
MOST_FRAMES = 100
# Of the processor's time for one episode. A slow renderer gives fewer frames.
RENDER_SECONDS = 3.0
PATIENCE_SECONDS = 15.0
# JPEGs in base64, by step.
Film = dict[int, str]


class Script(NamedTuple):
    """An episode to film. Its rewards tell whether it went the same way again."""

    actions: Sequence[Shaped[np.ndarray, "..."]]
    rewards: Float[np.ndarray, " step"]


def _jpeg(pixels: Shaped[np.ndarray, "height width ..."]) -> str:
    image, stream = Image.fromarray(np.asarray(pixels, np.uint8)), io.BytesIO()
    ImageOps.contain(image.convert("RGB"), FRAME_BOX, Image.Resampling.BOX).save(stream, "JPEG")
    return base64.b64encode(stream.getvalue()).decode()


def observed_films(episodes: Sequence[Mapping[int, Shaped[np.ndarray, "..."]]]) -> list[Film]:
    """From observations of any range, all on one scale of brightness."""
    every = [picture for pictures in episodes for picture in pictures.values()]
    low = min([0.0, *(float(each.min()) for each in every)])
    span = max([0.0, *(float(each.max()) for each in every)]) - low or 1.0
    return [{n: _jpeg((p - low) * (255 / span)) for n, p in own.items()} for own in episodes]


def within(films: Sequence[Film], most_bytes: int) -> list[Film]:
    """With frames left out evenly, until they fit."""
    size = sum(len(frame) for film in films for frame in film.values())
    if size <= most_bytes:
        return list(films)
    halved = [{step: film[step] for step in sorted(film)[::2]} for film in films]
    return within(halved, most_bytes) if halved != films else [{} for _ in films]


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


def _film(env: Env, seed: int, script: Script, stride: int) -> Film:
    space, steps, rewards, spent = env.action_space, len(script.actions), [], 0.0
    env.reset(seed=seed)
    film = {0: _jpeg(np.asarray(env.unwrapped.render()))}
    for number, row in enumerate(script.actions, start=1):
        action = row.astype(space.dtype).reshape(space.shape or ())
        sent = action.item() if isinstance(space, gymnasium.spaces.Discrete) else action
        rewards.append(float(env.step(sent)[1]))
        in_time = spent <= RENDER_SECONDS * (0.1 + number / steps)
        if number == steps or (number % stride == 0 and in_time):
            began = time.process_time()
            film[number] = _jpeg(np.asarray(env.unwrapped.render()))
            spent += time.process_time() - began
    if not np.allclose(rewards, script.rewards):
        raise RuntimeError("the episode went differently when it was rendered")
    return film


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


def _shoot(
    factory: Factory,
    seed: int,
    scripts: Sequence[Script],
    pipe: Connection,
    parents_end: Connection,
) -> None:
    # Held open here, it would keep this process waiting for a parent that has died.
    parents_end.close()
    _isolate()
    stride = math.ceil(max(len(script.actions) for script in scripts) / MOST_FRAMES)
    try:
        # A MuJoCo renderer that is collected blanks the next one's frames, so all are kept.
        films, used = [], []
        for script in scripts:
            with factory() as env:
                if "rgb_array" not in env.unwrapped.metadata.get("render_modes", ()):
                    return pipe.send("it has no rgb_array mode")
                used.append(env)
                films.append(_film(_offscreen(env), seed, script, stride))
        pipe.send(films)
    # It is anyone's renderer.
    except Exception as error:
        pipe.send(str(error).partition("\n")[0][:160].rstrip(".") or type(error).__name__)


def start_filming(
    factory: Factory, seed: int, scripts: Sequence[Script], replay_seconds: float, among: int
) -> Callable[[], list[Film] | str]:
    """Its result waits for the films, and gives the reason if there are none.

    It shares the processors with `among` - 1 others.
    """
    if "fork" not in multiprocessing.get_all_start_methods():
        return lambda: "rendering needs Linux or macOS"
    # A fork has the user's environment as it is, whether or not it can be pickled or imported.
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_shoot, args=(factory, seed, scripts, theirs, ours), daemon=True)
    child.start()
    theirs.close()
    deadline = time.monotonic() + among * (PATIENCE_SECONDS + 2 * replay_seconds)

    def wait() -> list[Film] | str:
        try:
            if not ours.poll(max(0.0, deadline - time.monotonic())):
                return "its renderer took too long"
            films: list[Film] | str = ours.recv()
            return films
        except EOFError:
            return "its renderer crashed"
        finally:
            child.kill()
            child.join()
            ours.close()

    return wait
