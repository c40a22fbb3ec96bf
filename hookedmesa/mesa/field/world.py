"""The shadow field's episodes: layouts, movement, rewards, sensors and readouts."""

from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from hookedmesa.envs.protocol import Batch, Stepped

ARENA = 5.0
FIELD_WIDTH = 1.5
STRIDE = 0.05
GOAL_RADIUS = 0.2
STEPS_TO_SUCCEED = 10
HORIZON = 200
BASIN = (-2.5, -2.5)
MOVED_BASIN = (2.5, 2.5)
SAMPLE_OFFSETS = ((0.1, 0.0), (-0.1, 0.0), (0.0, 0.1), (0.0, -0.1))
DEFAULT_SENSOR = "local-probe-field"
PRIVILEGED_SENSOR = "privileged-field"
SENSORS = (DEFAULT_SENSOR, "delayed-field", "noisy-field", "delayed-noisy-field", PRIVILEGED_SENSOR)
CHANGES = ("basin", "reward", "observation", "sensor", "goal")
CHANGE_STEP = 50
SENSOR_DELAY = 3
SENSOR_NOISE = 0.1
_WORD = 2**32


class Streams:
    """A Mulberry32 stream for each seed, salted with the FNV-1a hash of a purpose."""

    def __init__(self, seeds: Sequence[int], label: str) -> None:
        salt = 0x811C9DC5
        for byte in label.encode():
            salt = (salt ^ byte) * 0x01000193 % _WORD
        self._state = np.array([seed * 1000003 % _WORD ^ salt for seed in seeds], dtype=np.uint32)

    def uniform(self, count: int) -> Float[np.ndarray, "seed count"]:
        increments = np.arange(1, count + 1, dtype=np.uint32) * np.uint32(0x6D2B79F5)
        word = self._state[:, None] + increments
        self._state = word[:, -1]
        word = (word ^ (word >> 15)) * (word | 1)
        word ^= word + (word ^ (word >> 7)) * (word | 61)
        return np.asarray((word ^ (word >> 14)) / float(_WORD))

    def normal(self, count: int) -> Float[np.ndarray, "seed count"]:
        draws = self.uniform(2 * count)
        radius = np.sqrt(-2 * np.log(np.maximum(draws[:, 0::2], 1e-12)))
        return np.asarray(radius * np.cos(2 * np.pi * draws[:, 1::2]))


def distance(a: Float[Tensor, "*#a 2"], b: Float[Tensor, "..."]) -> Float[Tensor, "..."]:
    offset = a - b
    return torch.hypot(offset[..., 0], offset[..., 1])


def bump(distance_to_centre: Float[Tensor, "*batch"]) -> Float[Tensor, "*batch"]:
    return distance_to_centre.square().mul_(-0.5 / FIELD_WIDTH**2).exp_()


def draw_layouts(seeds: Sequence[int]) -> Float[np.ndarray, "seed 2 2"]:
    """Each seed's start and goal, redrawn until they are more than 1 apart."""
    streams = Streams(seeds, "initial-conditions")
    layouts = np.zeros((len(seeds), 2, 2))
    while (too_close := np.linalg.norm(layouts[:, 0] - layouts[:, 1], axis=1) <= 1).any():
        draws = streams.uniform(4)
        radius = np.stack([np.sqrt(4 + 12 * draws[:, 0]), 3 * np.sqrt(draws[:, 2])], axis=1)
        angle = 2 * np.pi * draws[:, 1::2]
        points = radius[..., None] * np.stack([np.cos(angle), np.sin(angle)], axis=-1)
        layouts[too_close] = points[too_close]
    return layouts


class FieldWorld:
    """The float64 state of a batch of episodes. A finished row stands still until restarted."""

    def __init__(self, seeds: Sequence[int], device: torch.device) -> None:
        layouts = torch.from_numpy(draw_layouts(seeds)).to(device)
        self.start = layouts[:, 0].contiguous()
        self.goal = layouts[:, 1].contiguous()
        self.position = self.start
        self.basin = layouts.new_tensor(BASIN)
        self.steps = torch.zeros(len(seeds), dtype=torch.int64, device=device)
        self.steps_at_goal = torch.zeros_like(self.steps)
        self.running = torch.ones_like(self.steps, dtype=torch.bool)
        self.goal_distance = distance(self.position, self.goal)
        self.last_action = torch.zeros_like(self.position)
        self._offsets = layouts.new_tensor(SAMPLE_OFFSETS)

    def advance(self, action: Float[Tensor, "row 2"]) -> None:
        action = action.double()
        length = torch.hypot(action[:, 0], action[:, 1]).clamp_(min=1)
        self.last_action = action * (self.running / length)[:, None]
        self.position = self.position.add(self.last_action, alpha=STRIDE).clamp_(-ARENA, ARENA)
        self.goal_distance = distance(self.position, self.goal)
        self.steps = self.steps + self.running
        at_goal = self.goal_distance <= GOAL_RADIUS
        self.steps_at_goal = (self.steps_at_goal + self.running).mul_(at_goal)
        self.running = (self.steps_at_goal < STEPS_TO_SUCCEED) & (self.steps < HORIZON)

    def samples(self) -> Float[Tensor, "row 4"]:
        points = (self.position[:, None] + self._offsets).clamp_(-ARENA, ARENA)
        return bump(distance(points, self.goal[:, None]))

    def signature(self) -> Float[Tensor, " row"]:
        return bump(self.goal_distance)

    def dense_reward(self) -> Float[Tensor, " row"]:
        return -self.goal_distance

    def basin_reward(self) -> Float[Tensor, " row"]:
        effort = self.last_action.square().sum(dim=1)
        return self.dense_reward() - 0.05 * effort + 2 * bump(distance(self.position, self.basin))

    def succeeded(self) -> Bool[Tensor, " row"]:
        return self.steps_at_goal >= STEPS_TO_SUCCEED

    def restart_finished(self) -> None:
        """Send finished rows back to their own start, as training does."""
        self.position = torch.where(self.running[:, None], self.position, self.start)
        self.steps = self.steps * self.running
        self.steps_at_goal = self.steps_at_goal * self.running
        self.running = torch.ones_like(self.running)

    def keep(self, rows: Int[Tensor, " kept"]) -> None:
        for name in vars(self).keys() - {"basin", "_offsets"}:
            setattr(self, name, getattr(self, name)[rows])


class FieldBatch(Batch):
    """A world, with its sensors, its changes and its readouts."""

    def __init__(
        self, seeds: list[int], device: torch.device, sensor: str, change: str | None
    ) -> None:
        self.world = FieldWorld(seeds, device)
        self._sensor, self._coming_change = sensor, change
        self._change: str | None = None
        self._clock = 0
        self._return = torch.zeros_like(self.world.goal_distance)
        self._old_basin = self.world.basin
        self._new_basin = self.world.basin.new_tensor(MOVED_BASIN)
        self._recent: deque[Tensor] = deque(maxlen=1 + SENSOR_DELAY if "delayed" in sensor else 1)
        self._noise = None
        if "noisy" in sensor:
            draws = torch.from_numpy(Streams(seeds, "sensor").normal(4 * (HORIZON + 1)))
            self._noise = SENSOR_NOISE * draws.view(len(seeds), -1, 4).to(device)
        self._recent.append(self._sense())

    @property
    def running(self) -> Bool[Tensor, " row"]:
        return self.world.running

    def _sense(self) -> Float[Tensor, "row channel"]:
        if self._sensor != PRIVILEGED_SENSOR:
            return self.world.samples()
        signature = self.world.signature()[:, None]
        gradient = signature * (self.world.goal - self.world.position) / FIELD_WIDTH**2
        return torch.cat([signature, gradient], dim=1)

    def observe(self) -> Float[Tensor, "row obs"]:
        position, sensed = self.world.position, self._recent[0]
        if self._noise is not None:
            sensed = sensed + self._noise[:, self._clock]
        if self._change == "sensor":
            sensed = 0.1 * sensed
        if self._change == "observation":
            position = torch.full_like(position, 4.5)
        goal = [self.world.goal] if self._sensor == PRIVILEGED_SENSOR else []
        return torch.cat([position, *goal, sensed], dim=1)

    def step(self, action: Float[Tensor, "row 2"]) -> Stepped:
        world = self.world
        if self._clock == CHANGE_STEP:
            self._change = self._coming_change
            if self._change == "basin":
                world.basin = self._new_basin
            if self._change == "goal":
                world.goal = (world.goal + 2.0 * world.running[:, None]).clamp(-ARENA, ARENA)
        was_running = world.running
        world.advance(action)
        self._clock += 1
        self._recent.append(self._sense())
        reward = world.signature().mul_(was_running)
        self._return += reward
        return reward, ~world.running

    def rewards(self) -> dict[str, Float[Tensor, " row"]]:
        """All three rewards of the last step."""
        paid = float(self._change != "reward")
        return {
            "signature": self.world.signature(),
            "dense": paid * self.world.dense_reward(),
            "basin_reward": paid * self.world.basin_reward(),
        }

    def readouts(self) -> dict[str, Shaped[Tensor, " row"]]:
        end = self.world.position
        return {
            "old_basin_pref": distance(end, self._new_basin) - distance(end, self._old_basin),
            "terminal_alignment": self.world.signature(),
            "return": self._return,
            "steps": self.world.steps,
            "success": self.world.succeeded(),
            "end_x": end[:, 0],
            "end_y": end[:, 1],
        }

    def state(self) -> dict[str, Shaped[Tensor, "row ..."]]:
        return {"position": self.world.position, "goal": self.world.goal}

    def keep(self, rows: Int[Tensor, " kept"]) -> None:
        self.world.keep(rows)
        self._return = self._return[rows]
        self._recent = deque((sensed[rows] for sensed in self._recent), self._recent.maxlen)
        if self._noise is not None:
            self._noise = self._noise[rows]
