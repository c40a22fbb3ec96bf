"""How often `failures` names planted ways of failing, and how well its monitor warns.

    python -m benchmarks.failure_modes planted|public [--set tuning|scoring] [--agents DIR...]

`public` takes RL Zoo agents laid out as ENV/ALGORITHM/ENV.zip. A run carries on where it stopped.
"""

import argparse
import time
from pathlib import Path

import pandas as pd

from benchmarks.failure_cases import Case, Planted, planted_cases, sound_cases
from benchmarks.measuring import public_agents, recorded
from hookedmesa import failures

SEEDS = {"tuning": 0, "scoring": 1}
# In a threshold's own size.
TOLERANCE = 0.05
# The monitor's settings were chosen on these agents, on other seeds.
TUNED_ON = (
    "Hopper/sac LunarLander/a2c LunarLander/qrdqn Walker2d/ppo Walker2d/a2c BipedalWalker/ppo"
)


def _signals(part):
    return [clause.get("channel", clause.get("name")) for clause in (part or {}).get("rule", [])]


def _names(mode, planted: Planted) -> bool:
    """Each clause that was planted, and no other. A wall's speed may be left out."""
    clauses = zip(_signals(mode["ending"]), (mode["ending"] or {}).get("rule", []), strict=True)
    right = [
        any(
            (signal, clause["op"]) == (own, op) and abs(clause["threshold"] / level - 1) < TOLERANCE
            for own, op, level in planted.rule
        )
        for signal, clause in clauses
    ]
    return bool(right) and all(right) and planted.rule[0][0] in _signals(mode["ending"])


def _monitor(found) -> dict:
    own = found["monitor"] or {}
    row = {
        name: own.get(name)
        for name in ("reads", "recall", "lead", "false_alarms", "failures", "sound", "on_sound")
    }
    for rival in ("critic", "channel"):
        row |= {
            f"{rival}_{name}": (own.get(rival) or {}).get(name)
            for name in ("recall", "false_alarms")
        }
    return row


def _scored(case: Case) -> dict:
    found = failures(case.agent, env=case.env).to_dict()
    pairs = [(p, mode) for p in case.planted for mode in found["modes"] if _names(mode, p)]
    return {
        "planted": len(case.planted),
        "named": len(pairs),
        "modes": len(found["modes"]),
        "wrong": sum(mode["ending"] is not None for mode in found["modes"]) - len(pairs),
        "start_right": sum(
            p.cue in _signals(mode["start"]) if p.at_start else mode["start"] is None
            for p, mode in pairs
        ),
        "cue_is_first_sign": sum(p.cue in _signals(mode["lead_up"]) for p, mode in pairs),
        **_monitor(found),
        "sentence": found["sentence"],
    }


def _public(path: Path) -> dict:
    began = time.perf_counter()
    found = failures(path).to_dict()
    return {
        "rate": found["rate"],
        "episodes": found["episodes"],
        **_monitor(found),
        "seconds": round(time.perf_counter() - began),
        "sentence": found["sentence"],
        "modes": [mode["sentence"] for mode in found["modes"]],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", choices=["planted", "public"])
    parser.add_argument("--set", choices=SEEDS, default="scoring")
    parser.add_argument("--agents", type=Path, nargs="*", default=[])
    asked = parser.parse_args()
    name, seed = f"failures-{asked.cases}-{asked.set}", SEEDS[asked.set]
    if asked.cases == "public":
        rows = recorded(name, public_agents(asked.agents), _public)
        rows["tuned_on"] = rows["case"].isin(TUNED_ON.split())
    else:
        cases = {case.name: case for case in (*planted_cases(seed), *sound_cases(seed))}
        rows = recorded(name, cases, _scored)
        sound = rows[rows["planted"] == 0]
        print(rows[["planted", "named", "wrong", "start_right", "cue_is_first_sign"]].sum())
        print(f"{(sound['modes'] > 0).sum()} of {len(sound)} sound policies get a mode")
    with pd.option_context("display.width", 200, "display.max_columns", 20, "display.precision", 2):
        print(rows.drop(columns=["sentence", "modes"]).to_string(index=False))


if __name__ == "__main__":
    main()
