"""A task that can be rendered, and the scenes of a saved result."""

import json
import tempfile
from pathlib import Path

import numpy as np
from pytest import MonkeyPatch
from torch import nn

from hookedmesa import HookedMesaPolicy, Pair, diff
from tests.analyses.gap_kit import QUICK, Echo, task, written, wrong_where

HOSTILE = ("<script>alert(1)</script>", '</script><img src="//x.invalid" onerror="alert(2)"><!--')


class Shown(Echo):
    """Each frame's brightness is the first number of the observation."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def render(self):
        assert self.render_mode == "rgb_array"
        return np.full((30, 40, 3), 127 * (1 + self.seen[0]), np.uint8)


class Target(nn.Linear):
    def forward(self, obs):
        return super().forward(obs["target"])


def image_policy():
    """For `Lit`."""
    return HookedMesaPolicy(Target(2, 2), obs_shape={"image": (1, 12, 12), "target": (2,)})


def region_diff(names=("sound", "flawed")):
    flawed = wrong_where(lambda obs, clock: obs[:, 2:3] > 0.4)
    return diff(Pair.of(written(), flawed, names), env=task(Shown), **QUICK)


def topics_of(result):
    """As they are saved, less the time that figures take."""
    with tempfile.TemporaryDirectory() as folder, MonkeyPatch.context() as patcher:
        patcher.setattr(type(result), "figures", lambda self: {})
        return json.loads((result.save(Path(folder, "run")) / "reports/episodes.json").read_text())


def scenes_of(result):
    """Those of the first topic. The page opens on the first."""
    return topics_of(result)[0]["scenes"]


def lines_of(scene):
    return {trace["name"]: trace["lines"] for trace in scene["traces"]}


def handed_steps(episode):
    return [step for first, last in episode["handed"] for step in range(first, last + 1)]
