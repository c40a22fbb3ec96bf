"""How often `diff` is right on planted pairs, and how often it explains real ones.

    python -m benchmarks.gaps planted tuning|scoring
    python -m benchmarks.gaps real tuning|scoring [--agents FOLDER]

Each pair adds a line to benchmarks/results/, and a pair that has one is not run again.
"""

import argparse
import json
import logging
import os
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.ensemble import HistGradientBoostingRegressor

from benchmarks import gap_pairs, gap_runs
from benchmarks.gap_pairs import Case
from benchmarks.gap_worlds import WORLDS
from hookedmesa import Pair, diff
from hookedmesa.analyses.diff.comparison import Comparison, DiffPlan, comparing
from hookedmesa.analyses.diff.confirm import CARRIES, confirm
from hookedmesa.analyses.diff.hybrids import Candidate, Choices, Inputs, Layers, Parts
from hookedmesa.analyses.diff.proposals import Proposer
from hookedmesa.analyses.diff.wording import Wording
from hookedmesa.analyses.pairs import prepare_pair
from hookedmesa.analyses.rules import Clause, Rule
from hookedmesa.episodes.rollout import record
from hookedmesa.policy.variants import weighted_layers
from hookedmesa.reports.json_text import plain

RESULTS = Path(__file__).parent / "results"
FIRST_SEEDS = {"tuning": 100, "scoring": 400}
THIRD_SEEDS = 50000
# How near a threshold must be: in deviations of its channel, and in steps.
NEAR, NEAR_STEPS = 0.25, 2
BASELINES = ("disagreement", "critic")


def candidate_of(finding: dict, compared: Comparison) -> Candidate:
    """A finding's condition, read back from its JSON."""
    visits = compared.hybrids.visits
    labels, time = visits.signals.labels, visits.signals.step_column
    match finding["kind"]:
        case "region":
            columns = [
                c["channel"] if "channel" in c else labels.index(c["name"]) for c in finding["rule"]
            ]
            both = zip(columns, finding["rule"], strict=True)
            return Rule.of(*(Clause(n, c["op"] == "<", c["threshold"]) for n, c in both))
        case "time":
            first, last = finding["steps"]
            return Rule.of(Clause(time, False, first), Clause(time, True, last + 1))
        case "action" if visits.actions.shape[2] == 1:
            return Choices(*finding["actions"])
        case "action":
            return Parts(tuple(finding["actions"]), visits.actions.shape[2])
        case "input":
            return Inputs(tuple(finding["channels"]))
    return Layers(tuple(finding["layers"]), len(weighted_layers(compared.hybrids.sides[0])))


def tested(candidate: Candidate, compared: Comparison) -> dict:
    """The test of a finding, by itself, on the third set of seeds and within half the budget."""
    [scored] = confirm(compared, [candidate], compared.hybrids.budget.total // 2)
    return plain(Wording.of(compared).finding(scored).to_json())


def value_gap(compared: Comparison) -> np.ndarray:
    """The better policy's value less the worse one's, in the states that both visit.

    Few of these policies come with a critic, so each gets one that is fitted to its own returns.
    """
    hybrids, values = compared.hybrids, []
    for side in hybrids.sides:
        run = record(side, hybrids.trial.on(compared.searched[:32]))
        steps = torch.arange(run.alive.shape[1]).expand_as(run.alive)[run.alive]
        states = np.column_stack([run.observations[run.alive].numpy(), steps])
        to_go = (run.rewards * run.alive).flip(1).cumsum(1).flip(1)[run.alive]
        critic = HistGradientBoostingRegressor(max_iter=40, random_state=0).fit(states, to_go)
        values.append(critic.predict(hybrids.visits.table[:, : states.shape[1]]))
    return np.maximum(values[0] - values[1], 0)


def baselines(compared: Comparison) -> dict:
    """The rule that best picks out high disagreement, or a high value gap, put to the same test."""
    proposer, found = Proposer(compared.hybrids.visits), {}
    targets = (compared.hybrids.visits.disagreement, value_gap(compared))
    for name, target in zip(BASELINES, targets, strict=True):
        rules = [proposer.box(target, columns) for columns in (proposer.columns, [proposer.time])]
        best = max(filter(None, rules), key=lambda rule: proposer.fit(rule, target), default=None)
        found[name] = best and tested(best, compared)
    return found


def _rounded(text: str) -> float:
    return float(f"{float(text):.4g}")


def measure(pair: Pair, **options: object) -> dict:
    start = sum(os.times()[:4])
    found = diff(pair, **options).to_dict()
    row = {key: found[key] for key in ("call", "readout", "gap", "episodes", "steps", "findings")}
    row["cpu_seconds"] = round(sum(os.times()[:4]) - start, 1)
    if found["call"] != "no-gap":
        third = options | {"seed_start": THIRD_SEEDS, "readout": found["readout"]}
        trial, ready = prepare_pair(pair, third)
        with comparing(ready, trial, DiffPlan()) as compared:
            for finding in (each for each in row["findings"] if each["confirmed"]):
                finding["again"] = tested(candidate_of(finding, compared), compared)["confirmed"]
            row |= baselines(compared)
    for finding in filter(None, [*row["findings"], *map(row.get, BASELINES)]):
        for key in [k for k in finding if k == "sentence" or k.endswith(("_low", "_high"))]:
            del finding[key]
    return row


def is_planted(finding: dict | None, case: Case) -> bool:
    flaw = case.flaw
    if finding is None or finding["kind"] != flaw.kind or not finding["confirmed"]:
        return False
    if flaw.steps:
        return bool(np.abs(np.subtract(finding["steps"], flaw.steps)).max() <= NEAR_STEPS)
    if flaw.rule:
        edges = {(c.get("channel"), c["op"]): c["threshold"] for c in finding["rule"]}
        return len(edges) == len(flaw.rule) and all(
            abs(edges.get((channel, op), np.inf) - edge) <= NEAR * case.spread[channel]
            for channel, op, edge in flaw.rule
        )
    key = {"action": "actions", "input": "channels", "weights": "layers"}[flaw.kind]
    return tuple(finding[key]) == getattr(flaw, key)


def measure_planted(case: Case) -> dict:
    env = WORLDS[case.world].make()
    row = measure(Pair.of(*case.pair), env=env, readout=env.judging.main_readout)
    first = next((f for f in row["findings"] if f["kind"] == case.flaw.kind), None)
    right = {"diff": first} | {name: row.get(name) for name in BASELINES}
    flaw = {key: value for key, value in asdict(case.flaw).items() if value}
    return {"flaw": flaw, "right": {n: is_planted(f, case) for n, f in right.items()}} | row


def _carried(finding: dict | None) -> float:
    confirmed = finding and finding["confirmed"] and finding["kind"] != "input"
    return min(finding["rescue"], finding["break"], 1) if confirmed else 0.0


def summary(rows: list[dict]) -> str:
    lines, rows = [], [row for row in rows if "call" in row]
    if nulls := [row for row in rows if row.get("flaw", {}).get("kind") == "none"]:
        false = sum(any(f["confirmed"] for f in row["findings"]) for row in nulls)
        gaps = sum(row["call"] != "no-gap" for row in nulls)
        lines.append(f"{len(nulls)} null pairs: {gaps} with a gap, {false} with a finding")
    if flawed := [row for row in rows if "flaw" in row and row not in nulls]:
        groups = [(row["flaw"]["kind"], "decoy" in row["flaw"]) for row in flawed]
        right = pd.DataFrame([row["right"] | {"pairs": 1} for row in flawed])
        right.index = pd.MultiIndex.from_tuples(groups, names=["kind", "decoy"])
        lines += [str(right.groupby(["kind", "decoy"]).sum()), f"{right.sum().to_dict()}"]
    gapped = [row for row in rows if row["call"] != "no-gap" and row not in nulls]
    confirmed = [[f for f in row["findings"] if f["confirmed"]] for row in gapped]
    hand_overs = [next((f for f in own if f["kind"] != "input"), None) for own in confirmed]
    explained = sum(any(_carried(f) >= CARRIES for f in own) for own in confirmed)
    lines.append(
        f"{len(gapped)} pairs with a gap: {explained} explained, by a confirmed hand-over that "
        f"carries {CARRIES} in both directions; {sum(map(bool, confirmed))} with any finding"
    )
    for name, best in {
        "diff": hand_overs,
        **{n: [r[n] for r in gapped] for n in BASELINES},
    }.items():
        carried = np.array(list(map(_carried, best)))
        lines.append(
            f"  {name}: {(carried > 0).sum()} hand-overs confirmed, {(carried >= CARRIES).sum()} "
            f"explain their gap, and {carried.mean():.2f} of a gap is carried on average"
        )
    again = [finding["again"] for own in confirmed for finding in own]
    first = [own[0]["again"] for own in confirmed if own]
    lines.append(
        f"Confirmed again: {sum(again)} of {len(again)}; {sum(first)} of {len(first)} first"
    )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", choices=["planted", "real"])
    parser.add_argument("part", choices=list(FIRST_SEEDS))
    parser.add_argument("--agents", type=Path, help="Public agents: <environment>/<algorithm>/")
    parser.add_argument("--only", default="", help="Text that a pair's name must hold.")
    asked = parser.parse_args()
    logging.disable(logging.WARNING)
    path, tuning = RESULTS / f"gaps-{asked.pairs}-{asked.part}.jsonl", asked.part == "tuning"
    path.touch()
    if asked.pairs == "planted":
        listed = [*gap_pairs.planted(FIRST_SEEDS[asked.part], 5 if tuning else 20)]
    else:
        listed = [*gap_runs.collapses(tuning), *gap_runs.couples(tuning)]
        listed += gap_runs.public(asked.agents, tuning) if asked.agents else []

    def rows() -> list[dict]:
        return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]

    for name, build in listed:
        if asked.only in name and name not in [row["name"] for row in rows()]:
            case, row = build(), {"name": name}
            if case is not None:
                row |= (
                    measure_planted(case)
                    if isinstance(case, Case)
                    else measure(case[0], env=case[1])
                )
            with path.open("a", encoding="utf-8") as stream:
                print(json.dumps(json.loads(json.dumps(row), parse_float=_rounded)), file=stream)
            print(name, row.get("call", "could not be built"), row.get("right", ""), flush=True)
    print(summary(rows()))


if __name__ == "__main__":
    main()
