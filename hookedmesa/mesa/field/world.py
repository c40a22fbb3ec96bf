"""The shadow field's physics: layouts, movement, rewards and the end of an episode."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from hookedmesa.mesa.field.mulberry import Streams

ARENA = 5.0
FIELD_WIDTH = 1.5
STRIDE = 0.05
GOAL_RADIUS = 0.2
STEPS_TO_SUCCEED = 10
HORIZON = 200
BASIN = (-2.5, -2.5)
MOVED_BASIN = (2.5, 2.5)
SAMPLE_OFFSETS = ((0.1, 0.0), (-0.1, 0.0), (0.0, 0.1), (0.0, -0.1))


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
        self.start, self.goal, self.position = (
            self.start[rows],
            self.goal[rows],
            self.position[rows],
        )
        self.steps, self.steps_at_goal = self.steps[rows], self.steps_at_goal[rows]
        self.running, self.goal_distance = self.running[rows], self.goal_distance[rows]
        self.last_action = self.last_action[rows]
