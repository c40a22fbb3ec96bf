"""Score `trace`, and ranking by weights, on policies with a planted circuit.

    python -m benchmarks.tracing development   # the set that the search was developed on
    python -m benchmarks.tracing scoring       # prints the scores in docs/trust.md

Each policy's outcome is kept in benchmarks/results/, so a run carries on where it stopped.
Delete that file to measure afresh.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from functools import partial, reduce
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.planted_circuits import FAMILIES, Planted, feedforward, recurrent
from hookedmesa.analyses.trace.run import trace

# Each set's first seed, and how many policies of each family it has.
SETS = {"development": (0, 2), "scoring": (1000, 4)}


def cases(name: str) -> Iterator[tuple[str, int, Callable[[int], Planted]]]:
    first, each = SETS[name]
    builders = {family: partial(feedforward, **options) for family, options in FAMILIES.items()}
    builders |= {"GRU": recurrent, "LSTM": partial(recurrent, lstm=True)}
    for index, (family, build) in enumerate(builders.items()):
        for seed in range(first + index * each, first + (index + 1) * each):
            yield family, seed, build


def by_weights(case: Planted) -> dict[str, list[int]]:
    """The units with the largest product of weights from the channel to the outputs. It is told
    the site, and how many units to take."""
    [(site, planted)] = case.circuit.items()
    into, onward = (
        reduce(lambda product, matrix: matrix @ product, part)
        for part in (case.matrices[: case.depth + 1], case.matrices[case.depth + 1 :])
    )
    sizes = np.abs(into[:, case.channel]) * np.linalg.norm(onward, axis=0)
    return {site: sorted(np.argsort(-sizes)[: len(planted)].tolist())}


def measure(case: Planted) -> dict[str, object]:
    started = time.process_time()
    result = trace(case.policy, [case.channel], method=case.method, env=case.env)
    return {
        "planted": case.circuit,
        "found": result.circuit,
        "by_weights": by_weights(case) if case.matrices else None,
        "restored": round(result.restored, 3),
        "control": round(result.control, 3),
        "cue_step": case.cue_step,
        "entry_step": result.memory_entry and result.memory_entry.step,
        "cpu_seconds": round(time.process_time() - started, 1),
    }


def summary(rows: pd.DataFrame) -> pd.DataFrame:
    def hits(found: str, truth: str) -> pd.Series:
        known = rows[found].notna() if found == "by_weights" else rows[truth].notna()
        return (rows[found] == rows[truth]).astype("Int64").where(known)

    counts = pd.DataFrame(
        {
            "policies": 1,
            "trace": hits("found", "planted"),
            "weights": hits("by_weights", "planted"),
            "entry step": hits("entry_step", "cue_step"),
        }
    )
    table = counts.groupby(rows["family"], sort=False).sum(min_count=1)
    table.loc["all"] = table.sum()
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", choices=SETS)
    name = parser.parse_args().set
    path = Path(__file__).parent / "results" / f"tracing-{name}.jsonl"
    path.touch()
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    for family, seed, build in list(cases(name))[len(rows) :]:
        rows.append({"family": family, "seed": seed} | measure(build(seed)))
        with path.open("a", encoding="utf-8") as stream:
            print(json.dumps(rows[-1]), file=stream)
    table = pd.DataFrame(rows)
    print(summary(table).to_string())
    print(table[["restored", "control", "cpu_seconds"]].agg(["min", "median", "max"]).to_string())


if __name__ == "__main__":
    main()
