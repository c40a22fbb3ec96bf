"""How often `repair` undoes a planted flaw, and what it gains on real agents.

    python -m benchmarks.repairs planted|sound|public|trained|random --agents DIR... [--set tuning]

`--agents` are RL Zoo agents, as ENV/ALGORITHM/ENV.zip. `trained` are checkpoints of short runs, and
`random` is a baseline for `public`. Each repair is judged on a third set of seeds. A run carries on
where it stopped.
"""

import argparse
import copy
import logging
import time
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import torch
from torch import nn

from benchmarks.measuring import public_agents, recorded
from benchmarks.more_training import THIRD_SEEDS
from hookedmesa import (
    Affine,
    Arm,
    HookedMesaPolicy,
    Intervened,
    Intervention,
    Trial,
    repair,
    rollout,
    sweep,
)
from hookedmesa.analyses.export.building import built_in
from hookedmesa.analyses.failures.criteria import criterion_for
from hookedmesa.episodes.endings import play
from hookedmesa.stats.ratios import mean_estimate

DRAWS = {"tuning": (1, 2, 3, 4), "scoring": (5, 6)}
# The sound policies, with how many flaws each gets.
SOUND = {
    **{"small-signature-terminal": 4, "medium-v1/protected": 4, "Pendulum/sac": 4},
    **{"Pendulum/ppo": 3, "Acrobot/ppo": 3, "MountainCar/dqn": 3, "MountainCarContinuous/sac": 2},
    **{"LunarLander/ppo": 4, "Hopper/trpo": 2, "Hopper/ars": 1},
    **{"mimic": 4, "mimic-discrete": 4},
}
# No flaw was planted in these while the search was tuned.
UNSEEN = {"Acrobot/a2c": 3, "MountainCar/a2c": 3, "MountainCarContinuous/ppo": 3}
# Those that fail in at least 2% of their episodes.
FAILING = "Hopper/sac Hopper/a2c LunarLander/a2c LunarLander/dqn LunarLander/qrdqn Ant/ppo"
FAILING += " Walker2d/a2c Walker2d/ars Walker2d/ppo Walker2d/sac Walker2d/trpo BipedalWalker/ppo"
# Each is an algorithm, a task and its steps of training. Every method then gets `TRAINED_BUDGET`.
RUNS = [("A2C", "CartPole-v1", 6000), ("PPO", "CartPole-v1", 4096), ("DQN", "CartPole-v1", 20_000)]
RUNS += [("PPO", "Acrobot-v1", 10_240), ("PPO", "InvertedPendulum-v5", 10_240)]
RUNS += [("PPO", "Hopper-v5", 10_240), ("PPO", "Walker2d-v5", 10_240)]
RUNS += [("A2C", "InvertedPendulum-v5", 6000)]
TRAINED_BUDGET, LEAST_LOSS, PLANTING_SEEDS = 100_000, 0.25, range(600_000, 600_016)
SECOND_SEEDS = range(600_100, 600_132)
OFFSETS, GAINS = 0.1 * 1.5 ** np.arange(9), (1.3 ** np.arange(1, 7), 0.75 ** np.arange(1, 7))


class Mimic(gymnasium.Env):
    """Act as a fixed random network does, on random states. No two of its inputs are alike."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (8,))

    def __init__(self, discrete: bool) -> None:
        random, self.discrete = np.random.default_rng(0), discrete
        self.action_space = (
            gymnasium.spaces.Discrete(4) if discrete else gymnasium.spaces.Box(-9, 9, (4,))
        )
        self.weights = [random.normal(size=(16, 8)) / 2, random.normal(size=(4, 16)) / 3]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.states = self.np_random.normal(size=(21, 8)).astype(np.float32)
        self.wanted, self.clock = np.tanh(self.states @ self.weights[0].T) @ self.weights[1].T, 0
        return self.states[0], {}

    def step(self, action):
        wanted, self.clock = self.wanted[self.clock], self.clock + 1
        miss = action != wanted.argmax() if self.discrete else np.abs(action - wanted).mean()
        return self.states[self.clock], 1.0 - miss, False, self.clock == 20, {}


def loaded(source) -> tuple[HookedMesaPolicy, dict]:
    """With the options that say where it runs."""
    if not str(source).startswith("mimic"):
        return HookedMesaPolicy.from_pretrained(source), {}
    env = partial(Mimic, source != "mimic")
    net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
    for layer, weight in zip(net[::2], env().weights, strict=True):
        layer.weight.data, layer.bias.data = torch.tensor(weight).float(), 0 * layer.bias.data
    return HookedMesaPolicy(net, head="identity" if source == "mimic" else "argmax"), {"env": env}


class Knobs:
    """Gains and offsets on a policy's channels and outputs, written apart from the product's."""

    def __init__(self, policy: HookedMesaPolicy, **options) -> None:
        self.trial = Trial.of(policy, seeds=PLANTING_SEEDS, jobs=1, **options)
        self.policy, sites = self.trial.fitted(policy), ["input.obs", list(policy.wiring.sites)[-1]]
        own = rollout(policy, PLANTING_SEEDS[:4], names_filter=sites, **options)
        values = [own.cache[site][own.alive] for site in sites]
        if policy.head.discrete:
            values[1] = values[1] - values[1].mean(dim=1, keepdim=True)
        self.spreads = {site: each.std(dim=0) for site, each in zip(sites, values, strict=True)}
        self.all = [
            (site, n) for site in sites for n in self.spreads[site].nonzero()[:, 0].tolist()
        ]

    def ladder(self, random) -> tuple[tuple[str, int], list[tuple[float, float]]]:
        """A random knob, with gains and offsets that grow."""
        site, place = self.all[random.integers(len(self.all))]
        way, is_score = random.integers(2), site != "input.obs" and self.policy.head.discrete
        if random.random() < 0.6 or is_score:
            spread = float(self.spreads[site][place]) * (1, -1)[way]
            return (site, place), [(1.0, size * spread) for size in OFFSETS]
        return (site, place), [(gain, 0.0) for gain in GAINS[way]]

    def edited(self, changes) -> Intervened:
        edits = {
            site: Affine(torch.ones(len(own)), torch.zeros(len(own)))
            for site, own in self.spreads.items()
        }
        for (site, place), (gain, offset) in changes:
            edits[site].gain[place], edits[site].offset[place] = gain, offset
        return Intervened(self.policy, [Intervention(*each) for each in edits.items()], "edited")

    def means(self, agents, seeds=PLANTING_SEEDS) -> tuple[np.ndarray, int]:
        played = sweep(None, [Arm(agent) for agent in agents], self.trial.on(seeds))
        scores = [own[self.trial.judged_on].mean() for own in played]
        return np.array(scores), int(sum(own["steps"].sum() for own in played))


def third_set(before, after, **options) -> dict:
    trial = Trial.of(before, seeds=THIRD_SEEDS, jobs=1, **options)
    both = play([Arm(before), Arm(after)], trial, "")
    criterion, (old, new) = criterion_for(trial, both), (e.readouts[trial.judged_on] for e in both)
    fails = [float(criterion.failed(each).mean()) if criterion else None for each in both]
    row = {
        "before": old.mean(),
        "after": new.mean(),
        "fails_before": fails[0],
        "fails_after": fails[1],
    }
    return row | mean_estimate(new - old).columns("gain")


def _repaired(policy, search=None, **options) -> dict:
    """`search` has the options that are the search's alone, and not the third set's."""
    began = time.process_time()
    result = repair(policy, jobs=1, **options, **(search or {}))
    row = {"repaired": result.repaired, "steps": result.steps, "budget": result.budget}
    row |= {"cpu_seconds": round(time.process_time() - began), "sentence": result.sentence}
    row["edited"] = [
        [key, own[key]]
        for own in result.edits
        for key in ("channel", "action", "layer")
        if key in own
    ]
    row["about_as_good"] = result.to_dict()["about_as_good"]
    return row | third_set(result.original, result.policy or result.original, **options)


@torch.no_grad()
def _in_first_layer(policy: HookedMesaPolicy, channel: int, gain: float, offset: float):
    """The actor's alone, so that neither the normaliser nor a critic of its own has the flaw."""
    policy = copy.deepcopy(policy)
    layer = next(each for each in policy.net.modules() if isinstance(each, nn.Linear))
    mean, std = (float(each[channel]) for each in policy.encoder.statistics())
    shift = layer.weight[:, channel] * ((gain - 1) * mean + offset) / std
    layer.bias = nn.Parameter(shift if layer.bias is None else layer.bias + shift)
    layer.weight[:, channel] *= gain
    return policy


def _planted(case) -> dict:
    """The smallest size of a random flaw that loses a quarter of the sound policy's score."""
    source, seed, (number, count) = case
    policy, options = loaded(source)
    knobs, random = Knobs(policy, **options), np.random.default_rng(seed)
    [sound], _ = knobs.means([knobs.policy])
    # A policy's flaws take turns at one list of draws, so that no two are the same.
    drawn = {(knob, own[0]): own for knob, own in (knobs.ladder(random) for _ in range(200))}
    for (knob, _), ladder in [*drawn.items()][number::count]:
        for size in ladder:
            flawed = knobs.edited([(knob, size)])
            # A few seeds may show a loss by luck.
            losses = (
                sound - knobs.means([flawed], own)[0] for own in (PLANTING_SEEDS, SECOND_SEEDS)
            )
            if all(loss > LEAST_LOSS * abs(sound) for loss in losses):
                where = ["channel" if knob[0] == "input.obs" else "action", knob[1]]
                held_in, flawed = "last layer", built_in(flawed)
                if where[0] == "channel":
                    held_in = ("normaliser", "first layer")[(number + seed[1]) % 2]
                if held_in == "first layer":
                    flawed = _in_first_layer(knobs.policy, knob[1], *size)
                row = _repaired(flawed, **options) | {"held_in": held_in}
                [whole], _ = knobs.means([knobs.policy], THIRD_SEEDS)
                row |= {"planted": [*where, *size], "sound": whole, "right": where in row["edited"]}
                return row | {"undone": bool(row["after"] >= whole - abs(whole) / 10)}
    return {}


def _at_random(policy, steps: int, **options) -> dict:
    """The best, on 16 seeds, of as many edits of one to three numbers as the steps allow."""
    knobs, random, best = Knobs(policy), np.random.default_rng(0), (-np.inf, None)
    while steps > 0:
        ladders = ([knobs.ladder(random) for _ in range(random.integers(1, 4))] for _ in range(8))
        agents = [
            knobs.edited([(knob, own[random.integers(5)]) for knob, own in each])
            for each in ladders
        ]
        means, spent = knobs.means(agents)
        steps, best = (
            steps - spent,
            max(best, (means.max(), agents[means.argmax()]), key=lambda e: e[0]),
        )
    return third_set(policy, best[1], **options)


def _trained(run) -> dict:
    import stable_baselines3 as sb3

    algorithm, env, steps = run
    model = getattr(sb3, algorithm)("MlpPolicy", env, seed=0, device="cpu").learn(steps)
    policy = HookedMesaPolicy.from_pretrained(model)
    row = _repaired(policy, {"budget": TRAINED_BUDGET}, env=env)
    model.learn(row["steps"], reset_num_timesteps=False)
    return row | {
        "trained_on": third_set(policy, HookedMesaPolicy.from_pretrained(model), env=env)["after"]
    }


def _random_baseline(spent, case) -> dict:
    name, file = case
    return _at_random(HookedMesaPolicy.from_pretrained(file), int(spent[name]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", choices=["planted", "sound", "public", "trained", "random"])
    parser.add_argument("--set", choices=DRAWS, default="scoring")
    parser.add_argument("--agents", type=Path, nargs="*", default=[])
    parser.add_argument("--only", default="", help="Texts, of which a case's name must hold one.")
    asked = parser.parse_args()
    logging.disable(logging.WARNING)
    files = public_agents(asked.agents)
    counts = SOUND if asked.set == "tuning" else SOUND | UNSEEN
    sources = {name: files.get(name, name) for name in counts}
    public = {name: files[name] for name in FAILING.split() if name in files}
    search = {"seed_start": 800_000} if asked.set == "tuning" else {}
    cases, score = public, partial(_repaired, search=search)
    if asked.cases == "planted":
        cases = {
            f"{name} {draw}.{number}": (sources[name], [draw, place], (number, count))
            for draw in DRAWS[asked.set]
            for place, (name, count) in enumerate(counts.items())
            for number in range(count)
        }
        score = _planted
    elif asked.cases == "sound":
        cases = {name: source for name, source in sources.items() if "mimic" not in name}
    elif asked.cases == "trained":
        cases, score = (
            {f"{env} {algorithm}": (algorithm, env, n) for algorithm, env, n in RUNS},
            _trained,
        )
    elif asked.cases == "random":
        spent = recorded(f"repairs-public-{asked.set}", {}, dict).set_index("case")["steps"]
        cases, score = (
            {name: (name, public[name]) for name in spent.index},
            partial(_random_baseline, spent),
        )
    cases = {
        name: own
        for name, own in cases.items()
        if any(text in name for text in asked.only.split(","))
    }
    rows = recorded(f"repairs-{asked.cases}-{asked.set}", cases, score)
    with pd.option_context("display.precision", 2):
        print(rows.drop(columns="sentence", errors="ignore").to_string(index=False))


if __name__ == "__main__":
    main()
