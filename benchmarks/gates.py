"""How often `gate` is wrong, and how many seeds it takes, on pairs planted in real episodes.

    python -m benchmarks.gates --agents DIR... [--set tuning|scoring]

It takes RL Zoo agents laid out as ENV/ALGORITHM/ENV.zip. Each is run on a pool of seeds, and so is
a dead policy, whose episodes are the crashes. Pairs are drawn from those, so that the true loss is
known. The control is a t test at the same looks, with the error rate divided among them.
"""

import argparse
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.measuring import public_agents, recorded
from hookedmesa.analyses.gate.run import DEFAULT_BUDGET, crash_score, looks_from
from hookedmesa.episodes.sweep import sweep
from hookedmesa.episodes.trial import DEFAULT_SEEDS, prepare_agents
from hookedmesa.stats.betting import Margin
from hookedmesa.stats.ratios import ALPHA, critical_t, t_statistic

SETS = {
    "tuning": ("Pendulum/ppo", "MountainCarContinuous/sac"),
    "scoring": ("Pendulum/sac", "LunarLander/ppo", "Acrobot/ppo", "Hopper/trpo"),
}
KINDS = ("new crashes", "old crashes", "all a little worse", "unpaired")
# The true loss, in tolerances.
LOSSES = (0, 0.5, 1, 2)
POOL, RUNS, TOLERANCE = 128, 200, 0.05
LOOKS = looks_from(DEFAULT_SEEDS, DEFAULT_BUDGET // 2)


@cache
def _pool(path: Path):
    trial, [agent] = prepare_agents([path], {"seeds": POOL, "jobs": 1})
    nothing = np.zeros(trial.env.action_space.shape, trial.env.action_space.dtype)
    sound, dead = (sweep(each, [[]], trial)[0]["return"] for each in (agent, lambda obs: nothing))
    return sound, dead, crash_score(trial, 1, sound)


def planted(kind, loss, sound, dead, random):
    """The new policy's scores and the old one's, whose means differ by `loss` of the old size."""
    seeds, others = random.integers(len(sound), size=(2, LOOKS[-1]))
    size, depth = abs(sound.mean()), (sound - dead).mean()

    def crashing(cost):
        return np.where(random.random(len(seeds)) < cost / depth, dead[seeds], sound[seeds])

    if kind == "new crashes":
        return crashing(loss * size), sound[seeds]
    if kind == "old crashes":
        cost = TOLERANCE * size
        return sound[seeds] - cost - loss * abs(sound.mean() - cost), crashing(cost)
    return sound[others if kind == "unpaired" else seeds] - loss * size, sound[seeds]


def by_betting(new, old, crash):
    return Margin(new, old, TOLERANCE, 0, crash, ALPHA).call


def by_t_test(new, old, crash):
    t = t_statistic(old - new - TOLERANCE * np.sign(old.mean()) * old)
    is_clear = abs(t) > critical_t(len(new), 2 * ALPHA / len(LOOKS))
    return "undecided" if not is_clear else "fail" if t > 0 else "pass"


def decided(test, new, old, crash):
    calls = ((test(new[:count], old[:count], crash), count) for count in LOOKS)
    return next((each for each in calls if each[0] != "undecided"), ("undecided", LOOKS[-1]))


def _scored(case) -> dict:
    number, name, path, kind, loss = case
    (sound, dead, crash), random = _pool(path), np.random.default_rng(number)
    pairs = [planted(kind, loss * TOLERANCE, sound, dead, random) for _ in range(RUNS)]
    row = {"agent": name, "kind": kind, "loss": loss}
    for prefix, test in (("", by_betting), ("t_", by_t_test)):
        calls, seeds = zip(*(decided(test, *pair, crash) for pair in pairs), strict=True)
        row |= {prefix + call: calls.count(call) / RUNS for call in ("pass", "fail", "undecided")}
        row[f"{prefix}seeds"] = float(np.median(seeds))
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", choices=SETS, default="scoring")
    parser.add_argument("--agents", type=Path, nargs="+", required=True)
    asked = parser.parse_args()
    paths = public_agents(asked.agents)
    cases = {
        f"{name}, {kind}, {loss}": (number, name, paths[name], kind, loss)
        for number, (name, kind, loss) in enumerate(product(SETS[asked.set], KINDS, LOSSES))
    }
    rows = recorded(f"gates-{asked.set}", cases, _scored).drop(columns=["case", "agent"])
    with pd.option_context("display.width", 200, "display.max_columns", 20, "display.precision", 3):
        print(rows.groupby(["loss", "kind"]).mean())
        print(rows.drop(columns="kind").groupby("loss").agg(["mean", "max"]))


if __name__ == "__main__":
    main()
