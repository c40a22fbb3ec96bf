"""Other ways to run Gymnasium episodes. Nothing here imports hookedmesa."""

import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import torch

Make = Callable[[], gymnasium.Env]
Forward = Callable[[torch.Tensor], torch.Tensor]
BATCH, ASYNC_ENVS = 64, 8


def _actions(forward: Forward, observations: Sequence[np.ndarray]) -> np.ndarray:
    return forward(torch.from_numpy(np.array(observations, dtype=np.float32))).numpy()


@torch.no_grad()
def plain_loop(
    make: Make, forward: Forward, seeds: Sequence[int], forced: Sequence[Sequence] | None = None
) -> np.ndarray:
    """Each episode's return and steps, 64 at a time. `forced` actions replace the policy's."""
    totals = np.zeros((len(seeds), 2))
    for first in range(0, len(seeds), BATCH):
        envs = {row: make() for row in range(first, min(first + BATCH, len(seeds)))}
        seen = {row: env.reset(seed=seeds[row])[0] for row, env in envs.items()}
        returns, number = dict.fromkeys(envs, 0.0), 0
        while seen:
            actions = _actions(forward, list(seen.values()))
            for row, action in zip(
                list(seen), actions.tolist() if actions.ndim == 1 else actions, strict=True
            ):
                sent = action if forced is None else forced[row][number]
                seen[row], reward, terminated, truncated, _ = envs[row].step(sent)
                returns[row] += reward
                if terminated or truncated:
                    totals[row] = returns[row], number + 1
                    del seen[row]
            number += 1
    return totals


@torch.no_grad()
def envpool_loop(
    make: Make, forward: Forward, seeds: Sequence[int], forced: Sequence[Sequence] | None = None
) -> np.ndarray:
    """As `plain_loop`, on EnvPool's copy of the task, with its threads. Ended rows are left."""
    import envpool

    totals = np.zeros((len(seeds), 2))
    for first in range(0, len(seeds), BATCH):
        own = list(seeds[first : first + BATCH])
        pool = envpool.make_gymnasium(make.args[0], num_envs=len(own), seed=own)
        obs, live, number = pool.reset()[0], np.arange(len(own)), 0
        while len(live):
            actions = forward(torch.from_numpy(obs).float()).numpy()
            if forced is not None:
                actions = np.array([forced[first + row][number] for row in live])
            obs, reward, terminated, truncated, _ = pool.step(actions, live)
            number, goes_on = number + 1, ~(terminated | truncated)
            totals[first + live, 0] += reward
            totals[first + live, 1] = number
            obs, live = obs[goes_on], live[goes_on]
    return totals


class _NextSeed(gymnasium.Wrapper):
    """Vector environments reset without a seed, and each must still run its share of ours."""

    def __init__(self, make: Make, seeds: Sequence[int]) -> None:
        super().__init__(make())
        self._seeds: Iterator[int] = iter(seeds)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        return self.env.reset(seed=next(self._seeds, None))


def _shared_out(make: Make, seeds: Sequence[int], count: int) -> list[Make]:
    return [partial(_NextSeed, make, seeds[index::count]) for index in range(count)]


@torch.no_grad()
def async_vector_env(make: Make, forward: Forward, seeds: Sequence[int]) -> np.ndarray:
    envs = gymnasium.vector.AsyncVectorEnv(_shared_out(make, seeds, ASYNC_ENVS))
    envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(envs)
    left, totals, (obs, _) = np.full(ASYNC_ENVS, len(seeds) // ASYNC_ENVS), [], envs.reset()
    while left.any():
        obs, _, terminated, truncated, info = envs.step(_actions(forward, obs))
        for index in np.flatnonzero((terminated | truncated) & (left > 0)):
            totals.append((info["episode"]["r"][index], info["episode"]["l"][index]))
            left[index] -= 1
    envs.close()
    return np.array(totals)


@torch.no_grad()
def evaluate_policy(make: Make, forward: Forward, seeds: Sequence[int]) -> np.ndarray:
    from stable_baselines3.common import evaluation, vec_env

    class Model:
        def predict(self, obs: np.ndarray, **_: object) -> tuple[np.ndarray, None]:
            return _actions(forward, obs), None

    envs = vec_env.DummyVecEnv(_shared_out(make, seeds, BATCH))
    found = evaluation.evaluate_policy(
        Model(), envs, len(seeds), return_episode_rewards=True, warn=False
    )
    return np.array(found).T


LOOPS = {
    "plain": plain_loop,
    "AsyncVectorEnv": async_vector_env,
    "evaluate_policy": evaluate_policy,
}

if __name__ == "__main__":
    # `simulators.py` has just written this file, so that start-up can be timed too.
    torch.set_num_threads(1)
    loop = (LOOPS | {"envpool": envpool_loop})[sys.argv[1]]
    totals = loop(*pickle.loads(Path(sys.argv[2]).read_bytes()))
    print(*totals.mean(axis=0))
