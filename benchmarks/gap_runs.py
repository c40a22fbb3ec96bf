"""Real pairs for the benchmark of `diff`: public agents, the zoo's couples, and collapsed runs."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations
from pathlib import Path

import numpy as np

from hookedmesa import Pair, list_zoo, timeline
from hookedmesa.analyses.pairs import load_pair
from hookedmesa.formats.checkpoints import checkpoints_in

# A pair, and its environment's id if it is not the shadow field.
Real = tuple[Pair, str | None]
Listed = Iterator[tuple[str, Callable[[], Real | None]]]
TODAYS_VERSIONS = {"LunarLander-v2": "LunarLander-v3", "Hopper-v3": "Hopper-v5"}
# The search was developed on these, and on the first forty couples, of which ten are kept.
TUNED_ON = {
    "Pendulum-v1 ppo sac",
    "MountainCar-v0 a2c dqn",
    "LunarLander-v2 dqn ppo",
    "LunarLander-v2 a2c ppo",
    "Hopper-v3 a2c trpo",
    "Acrobot-v1 a2c ppo",
}
TUNING_COUPLES, SCORING_COUPLES = slice(10), slice(40, 70)


def public(folder: Path, tuning: bool) -> Listed:
    """Every two agents of an environment, laid out as <environment>/<algorithm>/*.zip."""
    for task in sorted(folder.iterdir()):
        env = TODAYS_VERSIONS.get(task.name, task.name)
        for files in combinations(sorted(task.glob("*/*.zip")), 2):
            name = " ".join([task.name, *(file.parent.name for file in files)])
            if (name in TUNED_ON) == tuning:
                yield name, lambda files=files, env=env: (Pair.of(*files), env)


def couples(tuning: bool) -> Listed:
    """A random draw of the zoo's Small and Medium couples, within and across the tiers."""
    names = [name for name in list_zoo().to_frame()["name"] if not name.startswith("large")]
    every = list(combinations(sorted(names), 2))
    drawn = np.random.default_rng(0).permutation(len(every))
    for index in drawn[TUNING_COUPLES if tuning else SCORING_COUPLES]:
        yield " ".join(every[index]), lambda both=every[index]: (Pair.of(*both), None)
    for name in ("medium-v1", "large-v3") if tuning else ():
        yield name, lambda name=name: (load_pair(name), None)


def _collapsed(algorithm: str, seed: int) -> Real | None:
    """Train on CartPole, raise the learning rate, and take the drop that `timeline` finds."""
    import stable_baselines3 as sb3

    settings = {"n_steps": 512, "n_epochs": 6} if algorithm == "PPO" else {"n_steps": 16}
    model = getattr(sb3, algorithm)("MlpPolicy", "CartPole-v1", 1e-3, seed=seed, **settings)
    with tempfile.TemporaryDirectory() as folder:
        for stage, rate in enumerate([1e-3] * 4 + [0.01, 0.03, 0.1]):
            model.lr_schedule = lambda _, rate=rate: rate
            model.learn(2048, reset_num_timesteps=False)
            model.save(Path(folder, f"model_{2048 * (stage + 1)}_steps.zip"))
        change = timeline(folder, env="CartPole-v1", seeds=16, budget=400).change
        files = [each.path for each in checkpoints_in(folder)[0]]
        return change and (Pair.of(*(files[place] for place in change)), "CartPole-v1")


def collapses(tuning: bool) -> Listed:
    for seed in range(2) if tuning else range(20, 26):
        algorithm = ("PPO", "A2C")[seed % 2]
        yield f"{algorithm} collapse {seed}", partial(_collapsed, algorithm, seed)
