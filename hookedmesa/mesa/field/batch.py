"""A batch of shadow-field episodes: sensors, changes to the world and readouts."""

from collections import deque

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from hookedmesa.envs.protocol import Batch, Stepped
from hookedmesa.mesa.field.mulberry import Streams
from hookedmesa.mesa.field.world import (
    ARENA,
    FIELD_WIDTH,
    HORIZON,
    MOVED_BASIN,
    FieldWorld,
    distance,
)

DEFAULT_SENSOR = "local-probe-field"
PRIVILEGED_SENSOR = "privileged-field"
SENSORS = (DEFAULT_SENSOR, "delayed-field", "noisy-field", "delayed-noisy-field", PRIVILEGED_SENSOR)
CHANGES = ("basin", "reward", "observation", "sensor", "goal")
CHANGE_STEP = 50
SENSOR_DELAY = 3
SENSOR_NOISE = 0.1


class FieldBatch(Batch):
    def __init__(
        self, seeds: list[int], device: torch.device, sensor: str, change: str | None
    ) -> None:
        self.world = FieldWorld(seeds, device)
        self._sensor, self._coming_change = sensor, change
        self._change: str | None = None
        self._clock = 0
        self._return = torch.zeros_like(self.world.goal_distance)
        self._old_basin, self._new_basin = (
            self.world.basin,
            self.world.basin.new_tensor(MOVED_BASIN),
        )
        self._recent: deque[Tensor] = deque(maxlen=1 + SENSOR_DELAY * ("delayed" in sensor))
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
