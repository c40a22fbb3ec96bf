"""Whether the intervals of `stress` hold the breaking points of a plain Gymnasium loop.

    python -m benchmarks.breaking_points --agents FOLDER [--only TASK]

The loop shares only the policy with `stress`, and has other seeds. It runs both ends of each
interval: the policy should hold at the nearer one, and break at the further one. Each task adds its
lines to benchmarks/results/, and one that has them is not run again.
"""

import argparse
import json
import math
import os
from collections import deque
from pathlib import Path

import gymnasium
import mujoco
import numpy as np
import torch

from hookedmesa import HookedMesaPolicy, stress
from hookedmesa.reports.json_text import plain

RESULTS = Path(__file__).parent / "results" / "breaking-points.jsonl"
TOLERANCE, FIRST_SEED = 0.2, 70000
# The agent, today's id, the loop's seeds, and the changes.
TASKS = {
    "Pendulum": ("Pendulum-v1/ppo/Pendulum-v1.zip", "Pendulum-v1", 400, None),
    "LunarLander": ("LunarLander-v2/ppo/LunarLander-v2.zip", "LunarLander-v3", 96, None),
    "Hopper": ("Hopper-v3/trpo/Hopper-v3.zip", "Hopper-v4", 40, None),
}


def made(task: str, name: str, size: float) -> gymnasium.Env:
    env = gymnasium.make(task, disable_env_checker=True)
    model = getattr(env.unwrapped, "model", None)
    arrays = {"mass": ("body_mass", "body_inertia"), "friction": ("geom_friction",)}
    arrays |= {"damping": ("dof_damping",), "motor": ("actuator_gear",)}
    for array in arrays.get(name, ()):
        getattr(model, array)[:] *= size
        mujoco.mj_setConst(model, mujoco.MjData(model))
    return env


def episode(env: gymnasium.Env, seed: int, name: str, size: float):
    """Yields observations, is sent actions, and returns the return."""
    random, space, total = np.random.default_rng(seed), env.action_space, 0.0
    obs, is_box = env.reset(seed=seed)[0], isinstance(space, gymnasium.spaces.Box)
    seen, sent = deque(maxlen=int(size) + 1 if size > 0 else 1), []
    while True:
        seen.append(obs)
        obs = seen[0] if name == "observation-delay" else obs
        obs = obs + (size if name == "observation-bias" else 0)
        if name == "observation-noise":
            obs = obs + random.normal(0, size, obs.shape)
        action = yield obs
        sent.append(action)
        if name == "action-delay":
            idle = 0 * action if is_box else sent[0]
            action = sent[-1 - int(size)] if len(sent) > size else idle
        if name == "action-noise" and is_box:
            action = action + random.normal(0, size, action.shape)
        elif name == "action-noise" and random.random() < size:
            action = random.integers(space.n)
        if is_box:
            action = np.clip(action * (size if name == "action-gain" else 1), space.low, space.high)
        obs, reward, ended, late, _ = env.step(action if is_box else int(action))
        total += reward
        if ended or late:
            return total


@torch.no_grad()
def returns(policy, task: str, seeds: int, name: str = "", size: float = 0) -> np.ndarray:
    running = {n: episode(made(task, name, size), FIRST_SEED + n, name, size) for n in range(seeds)}
    seen, found = {n: next(each) for n, each in running.items()}, np.zeros(seeds)
    while seen:
        actions = policy(torch.tensor(np.array(list(seen.values())))).numpy()
        for n, action in zip(list(seen), actions, strict=True):
            try:
                seen[n] = running[n].send(action)
            except StopIteration as ended:
                found[n] = ended.value
                del seen[n]
    return found


def measured(task: str, folder: Path) -> list[dict]:
    file, env, seeds, changes = TASKS[task]
    policy, start = HookedMesaPolicy.from_pretrained(str(folder / file)), sum(os.times()[:4])
    result = stress(policy, env=env, changes=changes, jobs=1)
    cost = {"steps": result.steps, "cpu_seconds": round(sum(os.times()[:4]) - start)}
    print(result.details(), flush=True)
    unchanged, rows = returns(policy, env, seeds), []
    # The loop has no pushes.
    for limit in (each for each in result.changes if each.name != "push"):
        first = limit.directions[0]
        near, far = first.interval
        near -= limit.change.is_whole and limit.breaks_at is not None
        row = {"task": task, "name": limit.name, "breaks_at": first.breaks_at, **cost}
        for end, size in (("near", near), ("far", far)):
            if math.isfinite(size):
                lost = (unchanged - returns(policy, env, seeds, limit.name, size)) / abs(
                    unchanged.mean()
                )
                error = lost.std(ddof=1) / math.sqrt(seeds)
                row[end] = {"size": size, "loss": round(lost.mean(), 3), "error": round(error, 3)}
        row["agrees"] = row["near"]["loss"] <= TOLERANCE < row.get("far", {"loss": 1})["loss"]
        rows.append(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=Path, required=True, help="TASK/ALGORITHM/TASK.zip")
    parser.add_argument("--only", choices=TASKS)
    asked = parser.parse_args()
    torch.set_num_threads(1)
    rows = list(map(json.loads, RESULTS.read_text().splitlines())) if RESULTS.exists() else []
    for task in [asked.only] if asked.only else TASKS:
        if all(row["task"] != task for row in rows):
            rows += plain(measured(task, asked.agents))
            RESULTS.write_text("".join(json.dumps(row) + "\n" for row in rows))
    print(*rows, sep="\n")
    print(f"{sum(row['agrees'] for row in rows)} of {len(rows)} intervals agree.")


if __name__ == "__main__":
    main()
