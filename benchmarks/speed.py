"""Time hookedmesa against plain PyTorch, TransformerLens and nnsight, on an otherwise idle machine.

    pip install -c constraints.txt -e ".[bench]"
    python -m benchmarks.speed                    # all that needs no public agents
    python -m benchmarks.speed medium hooks       # some parts
    python -m benchmarks.speed --agents rl-trained-agents eval ablate diff table

Each contender runs in a process of its own, which gives its peak memory. Results are printed,
and kept in benchmarks/results/speed.json.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from benchmarks import on_envpool as envpool
from benchmarks.command_table import measure_commands
from benchmarks.hook_libraries import LIBRARIES, PlainActor, lens_model, torch_hooks
from benchmarks.measuring import isolated, peak_gigabytes, run_python, timed
from benchmarks.shortcuts import compare_shortcuts
from benchmarks.simulators import agent, compare_ablate, compare_diff, compare_eval
from benchmarks.sweeps import Job, Loop, Ours
from hookedmesa import HookedMesaPolicy
from hookedmesa.mesa.recipe import Recipe
from hookedmesa.mesa.training.ppo import Trainer
from hookedmesa.policy.kernels import Kernels

SWEEPS = ("registered", "audited", "ranks")
# The largest difference in a cell's mean alignment that counts as the same answer.
AGREEMENT = 0.01
MANY_SEEDS = 256


def cache_matching(pair: str) -> None:
    """Run in a process of its own, so that the search counts in no contender's peak memory."""
    assert Job(pair, 1).matching


def gigaflops() -> float:
    """The best float32 rate that a large product reaches, through BLAS or oneDNN."""
    threads = torch.get_num_threads()
    a, b = torch.randn(threads, 1024, 1024), torch.randn(threads, 1024, 1024)
    onednn = Kernels(torch.nn.Sequential(torch.nn.Linear(1024, 1024)), ["net.0"])
    [(_, packed)] = onednn.stages(0, 1, ())
    products = (lambda: a @ b, lambda: a.view(-1, 1024) @ b[0], lambda: packed(a.view(-1, 1024)))
    return max(threads * 2 * 1024**3 / 1e9 / timed(product, 15)[0] for product in products)


def needed_gigaflop(job: Job, donor_steps: float) -> float:
    """Each donor step takes one forward pass, and the recipient's layers after each site."""
    sizes = [2 * layer.weight.numel() for layer in job.pair.protected.net[::2]]
    return donor_steps * sum(sum(sizes[start:]) for start in range(len(sizes))) / 1e9


@torch.no_grad()
def run_contender(name: str, pair: str, repeats: int) -> dict[str, Any]:
    job = Job(pair, 64)
    if name == "one at a time":
        loop, sample = Loop(job, torch_hooks), job.seeds[:2]
        seconds, answers = timed(lambda: np.hstack([loop.registered([seed]) for seed in sample]), 1)
        runs = {"registered": (seconds * len(job.seeds) / len(sample), answers)}
        return {"runs": runs, "peak_gb": peak_gigabytes()}
    contender = Ours(job) if name == "hookedmesa" else Loop(job, LIBRARIES[name])
    # Imports and set-up are not timed.
    assert job.matched
    if name != "hookedmesa":
        for actor, _ in contender.roles + contender.matched_roles:
            with contender.library(actor, {}) as forward:
                forward(torch.zeros(1, 6))
    # The main job is held against the plain loop's, so one slow or quick run must not set that.
    times = 3 if name in ("hookedmesa", "plain") else repeats
    runs = {"registered": timed(contender.registered, times)}
    limit = (
        {"limit_seconds": needed_gigaflop(job, contender.donor_steps) / gigaflops()}
        if name == "hookedmesa"
        else {}
    )
    runs |= {sweep: timed(getattr(contender, sweep), repeats) for sweep in SWEEPS[1:]}
    return {"runs": runs, "peak_gb": peak_gigabytes()} | limit


def compare_sweeps(pair: str, repeats: int) -> dict[str, Any]:
    isolated(cache_matching, pair)
    found = {
        name: isolated(run_contender, name, pair, repeats)
        for name in ("hookedmesa", *LIBRARIES, "one at a time")
    }
    ours = found["hookedmesa"]["runs"]
    for name, result in found.items():
        for sweep, (seconds, answers) in result.pop("runs").items():
            difference = ours[sweep][1][:, : answers.shape[1]] - answers
            apart = float(np.abs(difference.mean(axis=1)).max())
            if apart > AGREEMENT:
                raise SystemExit(f"{name} disagrees with hookedmesa on {sweep}, by {apart:.3f}.")
            result[sweep] = {
                "seconds": seconds,
                "times_ours": seconds / ours[sweep][0],
                "apart": apart,
            }
    return found


@torch.no_grad()
def compare_hooks() -> dict[str, Any]:
    """Each call's time as a multiple of a bare forward pass, on Medium."""
    policy = HookedMesaPolicy.from_pretrained("medium-v1/protected")
    plain, bare = (
        PlainActor(HookedMesaPolicy.from_pretrained("medium-v1/protected")) for _ in range(2)
    )
    lens = lens_model(PlainActor(HookedMesaPolicy.from_pretrained("medium-v1/protected")))

    def raw(hooks: dict[int, Callable], obs: torch.Tensor) -> None:
        handles = [plain.net[index].register_forward_hook(hook) for index, hook in hooks.items()]
        plain(obs)
        for handle in handles:
            handle.remove()

    kept: dict[Any, torch.Tensor] = {}
    keep_all = dict.fromkeys(
        range(len(plain.net)), lambda module, _, out: kept.update({module: out.detach()})
    )
    calls = {
        "bare": bare,
        "cache: hookedmesa": policy.run_with_cache,
        "cache: torch hooks": lambda obs: raw(keep_all, obs),
        "cache: transformer-lens": lens.run_with_cache,
        "edit: hookedmesa": lambda obs: policy.run_with_hooks(
            obs, [("net.7", lambda h, hook: h * 0)]
        ),
        "edit: torch hooks": lambda obs: raw({7: lambda _, __, h: h * 0}, obs),
        "edit: transformer-lens": lambda obs: lens.run_with_hooks(
            obs, fwd_hooks=[("points.7", lambda h, hook: h * 0)]
        ),
    }
    found = {}
    for rows in (1, 64):
        obs = torch.randn(rows, 6)
        # Taking turns spreads the machine's slow moments over all of them.
        rounds = [
            [timed(lambda call=call, obs=obs: call(obs), 15)[0] for call in calls.values()]
            for _ in range(40)
        ]
        seconds = np.median(rounds, axis=0)
        found[f"batch {rows}"] = dict(zip(calls, seconds / seconds[0], strict=True)) | {
            "bare": seconds[0]
        }
    return found


def run_command(arguments: str, repeats: int) -> dict[str, float]:
    runs = [run_python(["-m", "hookedmesa_cli", *arguments.split()]) for _ in range(repeats)]
    return {
        "seconds": median(r.seconds for r in runs),
        "first_words": median(r.first_words for r in runs),
        "peak_gb": max(r.peak_gb for r in runs),
    }


def compare_many_seeds() -> dict[str, Any]:
    """The Large registered sweep, with each side as a whole process."""
    ours = run_command(f"patch --pair large-v3 --protocol registered --seeds {MANY_SEEDS}", 1)
    plain = run_python(["-m", "benchmarks.sweeps", "large-v3", str(MANY_SEEDS)])
    theirs = {"seconds": plain.seconds, "peak_gb": plain.peak_gb}
    return {"hookedmesa": ours, "plain": theirs | {"times_ours": plain.seconds / ours["seconds"]}}


def compare_large() -> dict[str, Any]:
    """With the whole main job, as a multiple of the plain loop's registered sweep alone."""
    found, job = compare_sweeps("large-v3", repeats=1), run_command("patch --pair large-v3", 3)
    plain = found["plain"]["registered"]["seconds"]
    ratios = {f"{name}_times_plain": job[name] / plain for name in ("seconds", "first_words")}
    return found | {"main job": job | ratios}


def ppo_steps_a_second() -> float:
    torch.set_num_threads(1)
    trainer = Trainer(Recipe("medium", "reward"), torch.device("cpu"))
    return (
        trainer.recipe.settings.envs * trainer.recipe.settings.steps / timed(trainer.update, 3)[0]
    )


COMMANDS = {
    "--help": 5,
    "patch --pair large-v3 --protocol registered": 3,
    "probe medium-v1/protected": 1,
    "probe medium-v1/protected --nonlinear": 1,
    "subspace --pair medium-v1 --layer net.7": 1,
    "subspace --pair medium-v1 --layer net.5 --method learned": 1,
    "ablate medium-v1/protected": 1,
    "trace medium-v1/protected --corrupt 2,3": 1,
    "features medium-v1/protected": 1,
}
LANDER = "LunarLander-v2"
PARTS = {
    "medium": lambda: compare_sweeps("medium-v1", repeats=3),
    "large": compare_large,
    "hooks": lambda: isolated(compare_hooks),
    "seeds": compare_many_seeds,
    "commands": lambda: {text: run_command(text, n) for text, n in COMMANDS.items()},
    "ppo": lambda: isolated(ppo_steps_a_second),
}
WITH_AGENTS = {
    "shortcuts": compare_shortcuts,
    "eval": lambda at: compare_eval(agent(at, "Hopper-v3", "a2c")),
    "ablate": lambda at: isolated(compare_ablate, agent(at, LANDER, "ppo")),
    "diff": lambda at: isolated(compare_diff, agent(at, LANDER, "ppo"), agent(at, LANDER, "dqn")),
    "envpool eval": lambda at: envpool.compare_eval(agent(at, "BipedalWalker-v3", "ppo")),
    "envpool ablate": lambda at: isolated(envpool.compare_ablate, agent(at, LANDER, "ppo")),
    "envpool diff": lambda at: isolated(
        envpool.compare_diff, agent(at, LANDER, "ppo"), agent(at, LANDER, "dqn")
    ),
    "envpool steps": lambda at: isolated(envpool.costs_of_a_step, at),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join([*PARTS, *WITH_AGENTS, "table"]))
    parser.add_argument(
        "--agents", type=lambda text: Path(text).resolve(), help="As ENV/ALGORITHM/ENV.zip."
    )
    parser.add_argument("--only", default="", help="A pattern for the table's cells.")
    options = parser.parse_args()
    parts = options.parts or [*PARTS, *[*WITH_AGENTS, "table"] * bool(options.agents)]
    if set(parts) - set(PARTS) and not options.agents:
        parser.error("Those parts need --agents.")
    path = Path(__file__).parent / "results" / "speed.json"
    results = json.loads(path.read_text()) if path.exists() else {}

    def keep(table: dict[str, Any], name: str, found: Any) -> None:
        table[name] = json.loads(
            json.dumps(found), parse_float=lambda text: float(f"{float(text):.3g}")
        )
        print(name, json.dumps(table[name]), flush=True)
        path.write_text(json.dumps(results, indent=1) + "\n")

    for part in parts:
        results.setdefault("instruction sets", {})[part] = torch.backends.cpu.get_cpu_capability()
        if part == "table":
            for cell, found in measure_commands(options.agents, options.only):
                keep(results.setdefault(part, {}), cell, found)
        else:
            keep(
                results, part, PARTS[part]() if part in PARTS else WITH_AGENTS[part](options.agents)
            )


if __name__ == "__main__":
    main()
