"""What more training with Stable-Baselines3 gains, as a baseline for `repair`.

    python -m benchmarks.more_training --agents DIR... --only Hopper/a2c,... [--steps N]

It trains on from the file's own weights, optimiser, settings and normaliser. That unpickles the
file, as the product never does, so give it only files that you trust.
"""

import argparse
import logging
import pickle
import sys
from functools import partial
from pathlib import Path

import gymnasium
import sb3_contrib
import stable_baselines3 as sb3
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.measuring import public_agents, recorded
from hookedmesa import HookedMesaPolicy, Trial, evaluate

# Neither the search nor the confirmation of a repair sees these.
THIRD_SEEDS = range(700_000, 700_064)
# Copies of the environment, and the learning rate at the start, as the RL Zoo trained them.
ZOO = {"LunarLander/a2c": (8, 0.00083), "Walker2d/trpo": (2, 0.001), "Walker2d/ars": (1, 0.03)}
ZOO |= {"BipedalWalker/ppo": (16, 0.00025)}


def trained_on(file: Path, algorithm: str, factory, steps: int, copies: int = 1, rate=None):
    for name in ("gym", "gym.spaces", "gym.spaces.box", "gym.spaces.discrete"):
        sys.modules.setdefault(name, sys.modules[name.replace("gym", "gymnasium")])
    env = DummyVecEnv([factory] * copies)
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    for statistics in file.parent.glob("*/vecnormalize.pkl"):
        normalizer = pickle.loads(statistics.read_bytes())
        vars(normalizer).update(spaces, norm_obs_keys=None, training=True)
        normalizer.set_venv(env)
        env = normalizer
    kind = getattr(sb3, algorithm.upper(), None) or getattr(sb3_contrib, algorithm.upper())
    # Schedules were pickled by an older Python, and cannot be read.
    fresh = {"lr_schedule": 0.0, "clip_range": 0.2, "_last_obs": None}
    fresh["delta_std_schedule"] = lambda left: 0.025
    fresh |= {} if rate is None else {"learning_rate": rate}
    if rate is not None and algorithm == "a2c":
        fresh["learning_rate"] = lambda left: rate * left
    model = kind.load(
        file, env, "cpu", custom_objects=spaces | fresh, verbose=0, seed=0, tensorboard_log=None
    )
    model._setup_lr_schedule()
    return model.learn(steps)


def _scored(steps: int, case: tuple[str, Path]) -> dict:
    name, file = case
    policy = HookedMesaPolicy.from_pretrained(file)
    factory = Trial.of(policy).env.factory
    model = trained_on(file, file.parent.name, factory, steps, *ZOO.get(name, ()))
    before = evaluate(policy, seeds=THIRD_SEEDS, jobs=1).readouts["return"]
    after = evaluate(model, env=factory, seeds=THIRD_SEEDS, jobs=1).readouts["return"]
    return {"steps": model.num_timesteps, "before": before.mean(), "after": after.mean()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=Path, nargs="+", required=True)
    parser.add_argument("--only", required=True)
    parser.add_argument("--steps", type=int, default=1_400_000)
    asked = parser.parse_args()
    logging.disable(logging.WARNING)
    gymnasium.logger.min_level = gymnasium.logger.ERROR
    files = public_agents(asked.agents)
    cases = {name: (name, files[name]) for name in asked.only.split(",")}
    print(recorded("more-training", cases, partial(_scored, asked.steps)).to_string())


if __name__ == "__main__":
    main()
