"""`eval`, `ablate` and `diff` on public agents, against other ways to run their episodes."""

import json
import pickle
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch

import hookedmesa
from benchmarks.gym_loops import BATCH, LOOPS, Make, plain_loop
from benchmarks.hook_libraries import LIBRARIES, PlainActor
from benchmarks.measuring import run_python, timed
from hookedmesa.episodes.trial import FIRST_FIT_SEED, Trial, prepare, seeds_in

EVAL_EPISODES = 512
# The hook libraries run one batch in this many, and their time is scaled by the steps.
SAMPLED = 6


def agent(agents: Path, task: str, algorithm: str) -> str:
    return str(agents / task / algorithm / f"{task}.zip")


def plainly(*files: str) -> tuple[Make, list[PlainActor], Trial]:
    trial, policies = prepare(files, {})
    recipe = trial.env.factory
    assert not recipe.wrappers and recipe.frame_stack == 1
    make = partial(gymnasium.make, recipe.source, disable_env_checker=True, **recipe.kwargs)
    return make, list(map(PlainActor, policies)), trial


def compare_eval(file: str, *flags: str, loops: Iterable[str] = LOOPS) -> dict[str, Any]:
    """Each contender is a whole process."""
    make, [actor], trial = plainly(file)
    ours = run_python(
        ["-m", "hookedmesa_cli", "eval", file, f"--seeds={EVAL_EPISODES}", "--json", *flags]
    )
    cells = json.loads(ours.printed)["cells"]
    steps = np.mean([cell["steps"] for cell in cells])
    found = {"hookedmesa": {"seconds": ours.seconds, "mean_steps": steps, "peak_gb": ours.peak_gb}}
    with tempfile.NamedTemporaryFile() as job:
        Path(job.name).write_bytes(pickle.dumps((make, actor, seeds_in(trial.env, EVAL_EPISODES))))
        for name in loops:
            other = run_python(["-m", "benchmarks.gym_loops", name, job.name])
            found[name] = {
                "seconds": other.seconds,
                "times_ours": other.seconds / ours.seconds,
                "mean_steps": float(other.printed.split()[-1]),
            }
    return found


def _against_libraries(
    ours: float, batches: list[Any], run: Callable[[Callable, Any], np.ndarray]
) -> tuple[dict[str, Any], np.ndarray]:
    """`run` gives a batch's returns and steps through a library. Also the plain loop's."""
    # More threads only slow networks this small.
    torch.set_num_threads(1)
    found, plain = {"hookedmesa": {"seconds": ours}}, None
    for name, library in LIBRARIES.items():
        run(library, batches[0])
        chosen = batches if plain is None else batches[::SAMPLED]
        seconds, totals = timed(lambda c=chosen, by=library: np.vstack([run(by, b) for b in c]))
        plain = totals if plain is None else plain
        seconds *= plain[:, 1].sum() / totals[:, 1].sum()
        found[name] = {"seconds": seconds, "times_ours": seconds / ours}
    return found | {"episodes": len(plain), "steps": plain[:, 1].sum()}, plain


def ablations(file: str, loop: Callable) -> tuple[list[Any], Callable[..., np.ndarray]]:
    """The episodes that give the units' means, the baseline, and each unit of the last layer, in
    batches; and what runs one of those through a library."""
    make, [actor], trial = plainly(file)
    site, fitting = len(actor.net) - 2, list(range(FIRST_FIT_SEED, FIRST_FIT_SEED + BATCH))
    values: list[torch.Tensor] = []
    with LIBRARIES["plain"](actor, {site: values.append}) as forward:
        loop(make, forward, fitting)
    mean = torch.cat(values).mean(dim=0)

    def run(library: Callable, batch: tuple[list[int], int | None]) -> np.ndarray:
        seeds, unit = batch
        hooks = (
            {}
            if unit is None
            else {site: lambda h: h.index_fill(1, torch.tensor(unit), mean[unit])}
        )
        with library(actor, hooks) as forward:
            return loop(make, forward, seeds)

    return [(fitting, None), *((trial.seeds, unit) for unit in (None, *range(len(mean))))], run


def compare_ablate(file: str) -> dict[str, Any]:
    hookedmesa.ablate(file, seeds=2, top=1)
    ours, result = timed(lambda: hookedmesa.ablate(file))
    found, plain = _against_libraries(ours, *ablations(file, plain_loop))
    _, baseline, *units = plain[:, 0].reshape(-1, BATCH).mean(axis=1)
    effects = result.to_frame().set_index("target")["effect"]
    theirs = np.array(units) - baseline
    ordered = effects[[f"unit {unit}" for unit in range(len(units))]]
    return found | {"effects_correlate": np.corrcoef(ordered, theirs)[0, 1]}


class _Logged(gymnasium.Wrapper):
    def __init__(self, make: Make, log: list[tuple[int, list[Any]]]) -> None:
        super().__init__(make())
        self._log = log

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        self._actions: list[Any] = []
        self._log.append((seed, self._actions))
        return self.env.reset(seed=seed)

    def step(self, action: Any) -> tuple:
        self._actions.append(action)
        return self.env.step(action)


def replayed(
    make: Make, actors: list[PlainActor], log: list[tuple[int, list[Any]]], loop: Callable
) -> tuple[list[Any], Callable[..., np.ndarray]]:
    """Logged episodes in batches, and what runs one of those while both policies are asked."""

    def run(library: Callable, batch: list[tuple[int, list[Any]]]) -> np.ndarray:
        with library(actors[0], {}) as one, library(actors[1], {}) as other:
            return loop(make, lambda obs: (one(obs), other(obs))[0], *zip(*batch, strict=True))

    return [log[start : start + BATCH] for start in range(0, len(log), BATCH)], run


def compare_diff(first: str, second: str) -> dict[str, Any]:
    """The others are told `diff`'s episodes, so they pay for both policies but not for a search."""
    make, actors, _ = plainly(first, second)
    log: list[tuple[int, list[Any]]] = []
    env = hookedmesa.GymEnvironment(partial(_Logged, make, log))
    # Taken on trust, no episode of it is played again.
    env.stepping, env.is_checked = replace(env.stepping, is_known=True), True
    logged = hookedmesa.diff((first, second), env=env, jobs=1)
    ours, result = timed(lambda: hookedmesa.diff((first, second)))
    assert len(log) == result.spent.episodes and logged.spent == result.spent
    found, _ = _against_libraries(ours, *replayed(make, actors, log, plain_loop))
    assert found["steps"] == result.spent.steps
    return found
