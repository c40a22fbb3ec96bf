"""Damage sound policy files, and check that each is then loaded rightly or refused clearly.

    python -m benchmarks.fuzz                      # 6,000 cases
    python -m benchmarks.fuzz --first 123 --cases 1    # one of them again

A case follows from its number and the seed. Each runs in a child process under a cap on memory and
time, so that a crash or a hang is a finding and not the end of the run. It needs Linux.
"""

import argparse
import contextlib
import logging
import multiprocessing
import re
import resource
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from random import Random

import torch
from onnx.reference import ReferenceEvaluator

from benchmarks.fuzz_damage import DAMAGES, damage
from benchmarks.fuzz_files import Target, write_targets
from hookedmesa import HookedMesaPolicy, InputError
from hookedmesa.policy.encoder import parts_of

MAX_EXTRA_BYTES = 2 * 2**30
MAX_SECONDS = 20
SOUND = ("loaded", "refused")


@dataclass(frozen=True)
class Case:
    number: int
    target: Target
    how: str
    content: bytes
    may_differ: bool

    def __str__(self) -> str:
        return f"case {self.number} ({self.how} {self.target.file})"


def _case(number: int, seed: int, targets: Sequence[Target]) -> Case:
    target = targets[number % len(targets)]
    how = DAMAGES[number // len(targets) % len(DAMAGES)].__name__
    sound = Path(target.file).read_bytes()
    return Case(number, target, how, *damage(sound, how, Random(f"{seed} {number}")))


@torch.no_grad()
def _acted(target: Target) -> tuple[torch.Tensor, torch.Tensor]:
    """Two observations, and the policy's actions for them."""
    policy = HookedMesaPolicy.from_pretrained(target.policy, **target.options)
    random = torch.Generator().manual_seed(0)
    obs = {
        key: torch.rand(2, *(part.shape or ()), generator=random)
        for key, part in parts_of(policy.encoder).items()
    }
    return next(iter(obs.values())), policy.step(obs.get("", obs), None).action


def _by_onnx(path: str, obs: torch.Tensor) -> torch.Tensor | None:
    """What onnx's own evaluator gives, if it can run the file."""
    with contextlib.suppress(Exception):
        evaluator = ReferenceEvaluator(Path(path).read_bytes())
        [name] = evaluator.input_names
        rows = [evaluator.run(None, {name: row[None].numpy()})[0].flatten() for row in obs]
        return torch.stack([torch.tensor(row, dtype=torch.float32) for row in rows])
    return None


def _outcome(case: Case, sound: torch.Tensor) -> str:
    try:
        obs, action = _acted(case.target)
    except InputError as error:
        if re.search("MemoryError|allocate|bad_alloc", f"{error} {error.__context__}"):
            return f"ran out of memory: {error}"
        return "refused" if len(str(error)) < 2000 and "\n" not in str(error) else "unclear refusal"
    except Exception as error:
        return f"raised {error!r:.200}"
    expected = None if case.may_differ else sound
    if ".onnx" in case.target.file:
        expected = _by_onnx(case.target.file, obs)
    # A flipped exponent makes a weight so large that rounding decides the action.
    if expected is None or not expected.abs().max() < 1e3:
        return "loaded"
    same = action.shape == expected.shape and torch.allclose(action, expected, 1e-3, 1e-3)
    return "loaded" if same else "gave other actions"


def _serve(connection: Connection, sound: dict[str, torch.Tensor]) -> None:
    torch.set_num_threads(1)
    logging.disable()
    warnings.simplefilter("ignore")
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + MAX_EXTRA_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    while True:
        case = connection.recv()
        connection.send(_outcome(case, sound[case.target.file]))


@contextlib.contextmanager
def _child(sound: dict[str, torch.Tensor]) -> Iterator[Connection]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=_serve, args=(theirs, sound))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()


def _asked(child: Connection, case: Case) -> str:
    file = Path(case.target.file)
    sound = file.read_bytes()
    file.write_bytes(case.content)
    try:
        child.send(case)
        return str(child.recv()) if child.poll(MAX_SECONDS) else f"took over {MAX_SECONDS} s"
    except EOFError:
        return "crashed the process"
    finally:
        file.write_bytes(sound)


def fuzz(numbers: range, seed: int = 0) -> Iterator[tuple[Case, str]]:
    """Each case with its outcome. It writes into the current folder."""
    targets, waiting = write_targets(), list(numbers)[::-1]
    sound = {target.file: _acted(target)[1] for target in targets}
    while waiting:
        with _child(sound) as child:
            outcome = SOUND[0]
            while waiting and outcome in SOUND:
                case = _case(waiting.pop(), seed, targets)
                yield case, (outcome := _asked(child, case))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in (("first", 0), ("cases", 6000), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    given, counts = parser.parse_args(), Counter[str]()
    logging.disable()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for case, outcome in fuzz(range(given.first, given.first + given.cases), given.seed):
            counts[outcome if outcome in SOUND else "findings"] += 1
            if outcome not in SOUND:
                print(f"{case}: {outcome}", flush=True)
    print(", ".join(f"{counts[name]:,} {name}" for name in (*SOUND, "findings")))
    sys.exit(bool(counts["findings"]))


if __name__ == "__main__":
    main()
