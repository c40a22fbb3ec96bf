"""How often `diff` across two environments names a planted mistake, and undoes it.

    python -m benchmarks.transfer tuning|scoring [--agents FOLDER] [--only TASK]

Without the public agents' folder, only CartPole's controller runs. Each case adds a line to
benchmarks/results/, and one that has a line is not run again.
"""

import argparse
import json
import logging
import os
from itertools import cycle
from pathlib import Path

import numpy as np
import torch

from benchmarks.transfer_cases import HARMLESS, KINDS, TASKS, allowed, drawn, wrapper
from hookedmesa import diff, evaluate
from hookedmesa.reports.json_text import plain

RESULTS = Path(__file__).parent / "results"
SETS = {"tuning": 1, "scoring": 3}
# For each task.
SINGLES, DOUBLES, HARMLESS_CASES, SEEDS, THIRD_SEEDS = 6, 2, 2, 24, 50000
# A planted mistake counts only if it costs this share of the score by itself.
HARMFUL = 0.25


def returns(agent, task: str, mistakes=None, unlike: bool = False, seeds: int = 8) -> float:
    own = TASKS[task]
    options = {"env": own.env, "max_steps": own.max_steps, "seeds": seeds, "jobs": 1}
    wrappers = None if mistakes is None else [wrapper(task, mistakes, unlike)]
    found = evaluate(agent, **options, seed_start=THIRD_SEEDS, wrappers=wrappers)
    return float(found.readouts["return"].mean())


def planted(agent, task: str, names, count: int, random) -> list[dict]:
    """Harmful mistakes of different kinds. `names` go round, so that all sorts are used."""
    mistakes, unchanged = [], returns(agent, task)
    for name in names:
        kinds = [KINDS[each["name"]] for each in mistakes]
        if (
            not allowed(TASKS[task], name)
            or KINDS[name] in kinds
            or (count > 1 and name == "reward")
        ):
            continue
        for _ in range(3):
            mistake = drawn(name, TASKS[task], random)
            if unchanged - returns(agent, task, [mistake]) > HARMFUL * abs(unchanged):
                mistakes.append(mistake)
                break
        if len(mistakes) == count:
            return mistakes
    raise AssertionError


def case_of(agent, which: str, task: str, number: int) -> dict:
    place = list(TASKS).index(task)
    random, own = np.random.default_rng([SETS[which], place, number]), TASKS[task]
    # Every sort of mistake comes up about equally often in a set.
    order = np.random.default_rng(SETS[which]).permutation(list(KINDS)).tolist()
    first = (place * SINGLES + number) % len(order)
    names = (
        order[first:] + order[:first] if number < SINGLES else random.permutation(order).tolist()
    )
    count = 1 if number < SINGLES else 2 if number < SINGLES + DOUBLES else 0
    mistakes = planted(agent, task, cycle(names), count, random) if count else []
    beside = []
    if count == 0 or number % 3 == 0:
        # Another pay changes the return, so by itself it is a finding.
        taken = [n for each in mistakes for n in each["where"]]
        is_paid = count == 0 or any(each["name"] == "reward" for each in mistakes)
        beside = [
            drawn(
                str(random.choice(HARMLESS[is_paid:])),
                own,
                random,
                taken if len(taken) < own.channels else (),
            )
        ]
    return {
        "task": task,
        "number": number,
        "mistakes": mistakes,
        "harmless": beside,
        "unlike_starts": (number + place) % 2 == 1,
    }


def is_named(mistake: dict, findings: list[dict]) -> bool:
    """Dynamics can only be described. Anything else must be confirmed, and exact."""
    kind = KINDS[mistake["name"]]
    for each in (each for each in findings if each["kind"] == kind):
        if kind in ("observation", "actuation"):
            return (
                each["confirmed"] and each.get("channels", each.get("actions")) == mistake["where"]
            )
        if kind == "delay":
            return each["confirmed"] and each["steps"] == mistake["size"]
        return each["confirmed"] or kind == "dynamics"
    return False


def measured(agent, case: dict) -> dict:
    task, own, start = case["task"], TASKS[case["task"]], sum(os.times()[:4])
    planted_all, unlike = case["mistakes"] + case["harmless"], case["unlike_starts"]
    options = {"env": own.env, "max_steps": own.max_steps, "seeds": SEEDS, "jobs": 1}
    result = diff(agent, other_wrappers=[wrapper(task, planted_all, unlike)], **options)
    row = case | {"call": result.call, "cpu_seconds": round(sum(os.times()[:4]) - start, 1)}
    findings, kinds = (
        result.to_dict()["findings"],
        [KINDS[each["name"]] for each in case["mistakes"]],
    )
    row["findings"] = [
        {"words": f.words, "kind": f.kind, "confirmed": f.confirmed} for f in result.found
    ]
    row["named"] = all(is_named(each, findings) for each in case["mistakes"])
    row["blamed"] = [
        f["kind"] for f in findings if f["kind"] not in kinds and (f["confirmed"] or not kinds)
    ]
    if kinds and set(kinds) <= {"observation", "actuation"}:
        # On seeds that diff never saw, and in the first place's pay.
        unpaid = [each for each in planted_all if each["name"] != "reward"]
        second = returns(agent, task, unpaid, unlike, SEEDS)
        mended = returns(result.policy, task, unpaid, unlike, SEEDS) if result.policy else second
        sound = returns(agent, task, [e for e in case["harmless"] if e in unpaid], unlike, SEEDS)
        row["recovered"] = round((mended - second) / (sound - second), 3)
    return row


def summary(rows: list[dict]) -> str:
    lines = []
    for count, name in ((1, "single mistakes"), (2, "double mistakes")):
        own = [row for row in rows if len(row["mistakes"]) == count]
        lines.append(f"{sum(row['named'] for row in own)} of {len(own)} {name} are named")
    for has, name in (
        (True, "cases with a mistake blame something else"),
        (False, "harmless cases are blamed"),
    ):
        own = [row for row in rows if bool(row["mistakes"]) == has]
        lines.append(f"{sum(bool(row['blamed']) for row in own)} of {len(own)} {name}")
    shares = [row["recovered"] for row in rows if "recovered" in row]
    lines.append(f"{sum(s >= 0.9 for s in shares)} of {len(shares)} that can be undone recover 90%")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=SETS)
    parser.add_argument(
        "--agents", type=Path, nargs="*", default=[], help="TASK/ALGORITHM/TASK.zip"
    )
    parser.add_argument("--only", choices=TASKS, nargs="*")
    asked = parser.parse_args()
    logging.getLogger("hookedmesa").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    path = RESULTS / f"transfer-{asked.which}.jsonl"
    rows = list(map(json.loads, path.read_text().splitlines())) if path.exists() else []
    for task in asked.only or TASKS:
        agent = TASKS[task].agent
        if isinstance(agent, str):
            agent = next((str(f / agent) for f in asked.agents if (f / agent).exists()), None)
        for number in range(SINGLES + DOUBLES + HARMLESS_CASES) if agent else ():
            if all((row["task"], row["number"]) != (task, number) for row in rows):
                rows.append(plain(measured(agent, case_of(agent, asked.which, task, number))))
                with path.open("a") as file:
                    print(json.dumps(rows[-1]), file=file)
    print(summary(rows))


if __name__ == "__main__":
    main()
