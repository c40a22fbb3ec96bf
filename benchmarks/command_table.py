"""Every command on four kinds of task, and those that search on public agents.

One process gives both times: all of it is the command's, and the call inside it is Python's.
"""

import json
import re
import sys
import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.measuring import run_python, timed

SEEDS = 64
COMMANDS = {
    "rollout": "",
    "eval": "eval {a}",
    "ablate": "ablate {a} --top 4",
    "steer": "steer {a} --direction component:1 --strengths=-1,1",
    "probe": "probe {a}",
    "features": "features {a}",
    "trace": "trace {a} --corrupt 0",
    "subspace": "subspace --protected {a} --collapsed {b} --ranks 1 --layer {layer}",
    "patch": "patch {a} {b} --no-explain",
    "diff": "diff {a} {b}",
    "timeline": "timeline {a} {b} --order given",
}
# With their defaults, on whole episodes.
SEARCHES = {
    "failures": "failures {a}",
    "repair": "repair {a}",
    "stress": "stress {a}",
    "diff": "diff {a} {b}",
    "diff of two environments": "diff {a} --other-wrappers FrameSkip(skip=2)",
}
SEARCHED = {"Acrobot-v1": ("a2c", "ppo"), "BipedalWalker-v3": ("ppo", "trpo")}
# The agents of the README and of the manual's page on repairs.
EXAMPLES = [("Hopper-v3", "sac", "failures"), ("Hopper-v3", "sac", "repair")]
EXAMPLES += [("LunarLander-v2", "a2c", "repair")]


class Task(NamedTuple):
    a: str
    b: str
    layer: str
    max_steps: int
    env: dict[str, Any]


def _untrained(name: str, folder: Path) -> tuple[str, str, str]:
    """A policy, a copy with another last layer, and their last hidden layer."""
    import torch
    from torch import nn

    import hookedmesa
    from hookedmesa.policy.encoder import ObservationEncoder

    class Recurrent(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.cell, self.mix = nn.GRUCell(17, 128), nn.Linear(128, 64)
            self.act, self.last = nn.Tanh(), nn.Linear(64, 6)

        def forward(self, obs: torch.Tensor, state: torch.Tensor) -> tuple:
            state = self.cell(obs, state)
            return self.last(self.act(self.mix(state))), state

    torch.manual_seed(0)
    if name == "recurrent":
        net = Recurrent()
        policy = hookedmesa.HookedMesaPolicy(
            net, head="tanh", initial_state=lambda n: torch.zeros(n, 128)
        )
        policy.step(torch.zeros(1, 17), policy.initial_state(1))
    else:
        shapes = ((4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1))
        layers = [each for shape in shapes for each in (nn.Conv2d(*shape), nn.ReLU())]
        net = nn.Sequential(
            *layers, nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 4)
        )
        encoder = ObservationEncoder((4, 84, 84), std=255.0, channels_first=True)
        policy = hookedmesa.HookedMesaPolicy(net, head="argmax", encoder=encoder)
    files = [str(folder / f"{name}_{number}_steps.safetensors") for number in (1, 2)]
    hookedmesa.save_policy(policy, files[0])
    list(policy.net.children())[-1].reset_parameters()
    hookedmesa.save_policy(policy, files[1])
    return *files, policy.hidden_layers[-1]


def _tasks(agents: Path, folder: Path) -> Iterator[tuple[str, Task]]:
    def public(task: str, *algorithms: str) -> list[str]:
        return [str(agents / task / algorithm / f"{task}.zip") for algorithm in algorithms]

    yield "Acrobot, MLP", Task(*public("Acrobot-v1", "ppo", "a2c"), "net.3", 100, {})
    yield "BipedalWalker, MLP", Task(*public("BipedalWalker-v3", "ppo", "trpo"), "net.3", 20, {})
    yield "HalfCheetah, GRU", Task(*_untrained("recurrent", folder), 50, {"env": "HalfCheetah-v5"})
    atari = {"env": "BreakoutNoFrameskip-v4", "wrappers": "AtariWrapper", "frame_stack": 4}
    # An untrained network's likeliest action never changes.
    atari["sample"] = True
    yield "Breakout, CNN", Task(*_untrained("convolutional", folder), 20, atari)


def _timed_command(arguments: list[str]) -> None:
    """Runs in the measured process, and prints the seconds in the function behind the command."""
    import hookedmesa
    from hookedmesa_cli.main import main

    name = {"eval": "evaluate"}.get(arguments[0], arguments[0])
    function = getattr(hookedmesa, name)

    def timing(*args: Any, **kwargs: Any) -> Any:
        seconds, result = timed(lambda: function(*args, **kwargs))
        print("in Python:", seconds)
        return result

    for module in (hookedmesa, sys.modules[function.__module__]):
        setattr(module, name, timing)
    sys.argv[1:] = arguments
    main()


def _timed_rollout(file: str, seeds: str, options: str) -> None:
    import hookedmesa
    from hookedmesa.episodes.trial import prepare

    trial, [policy] = prepare([file], json.loads(options))
    site = policy.hidden_layers[-1]
    seconds, _ = timed(
        lambda: hookedmesa.rollout(
            policy, range(int(seeds)), env=trial.env, sample=trial.sample, names_filter=site
        )
    )
    print("in Python:", seconds)


def _cells(agents: Path, folder: Path) -> Iterator[tuple[str, list[str]]]:
    for (name, task), (command, line) in product(_tasks(agents, folder), COMMANDS.items()):
        options = task.env | {"max_steps": task.max_steps}
        flags = [f"--{n.replace('_', '-')}={v}".removesuffix("=True") for n, v in options.items()]
        arguments = [*(word.format(**task._asdict()) for word in line.split()), *flags]
        if command == "rollout":
            arguments = [command, task.a, str(SEEDS), json.dumps(options)]
        yield f"{name}: {command}", arguments
    for (name, algorithms), (command, line) in product(SEARCHED.items(), SEARCHES.items()):
        a, b = (agents / name / algorithm / f"{name}.zip" for algorithm in algorithms)
        yield f"{name}: {command}", [word.format(a=a, b=b) for word in line.split()]
    for name, algorithm, command in EXAMPLES:
        yield f"{name}: {command}", [command, str(agents / name / algorithm / f"{name}.zip")]


def measure_commands(agents: Path, only: str = "") -> Iterator[tuple[str, dict[str, float]]]:
    """Each cell whose name matches `only`, such as `Acrobot.*: diff$`."""
    with tempfile.TemporaryDirectory() as folder:
        for cell, arguments in _cells(agents, Path(folder)):
            if re.search(only, cell):
                run = run_python(["-m", "benchmarks.command_table", *arguments])
                python = float(run.printed.partition("in Python:")[2].split()[0])
                yield cell, {"seconds": run.seconds, "in_python": python, "peak_gb": run.peak_gb}


if __name__ == "__main__":
    _timed_rollout(*sys.argv[2:]) if sys.argv[1] == "rollout" else _timed_command(sys.argv[1:])
