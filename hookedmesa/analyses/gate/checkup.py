"""`checkup`: one evaluation inside a training loop, which leaves the training as it was."""

import logging
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple, Unpack

import numpy as np
import torch

from hookedmesa import user_code
from hookedmesa.analyses.failures.criteria import Criterion, FailureSource, users_criterion
from hookedmesa.analyses.failures.modes import AT_A_LIMIT, Modes, whole_table
from hookedmesa.analyses.gate.result import GateResult
from hookedmesa.analyses.gate.run import check_shares, direction_of, gate, play_for_modes
from hookedmesa.analyses.rates import RATE
from hookedmesa.analyses.rules import Rule
from hookedmesa.analyses.signals import Signals
from hookedmesa.episodes.endings import Endings
from hookedmesa.episodes.trial import MAX_SEEDS, TrialOptions, prepare_agents, seeds_from
from hookedmesa.errors import InputError, check_count, option
from hookedmesa.formats.sources import PolicySource, load_agent
from hookedmesa.interventions.intervention import Agent
from hookedmesa.policy.controllers import streams_put_back
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.reports.document import amounts
from hookedmesa.stats.ratios import ALPHA, Sample, differs
from hookedmesa.workers import packed

MODES = "failure_modes/"
_log = logging.getLogger("hookedmesa")


class _Scored(NamedTuple):
    step: int
    agent: Agent
    scores: Sample


class _Way(NamedTuple):
    rule: Rule
    signals: Signals
    timed_out: bool


@dataclass(frozen=True)
class _Memory:
    """`tested` are the scores at the last of the `tests` of a drop, until the run recovers."""

    criterion: Criterion | None = None
    ways: Mapping[str, _Way] = field(default_factory=dict)
    best: _Scored | None = None
    tested: Sample | None = None
    tests: int = 0


@dataclass(frozen=True)
class CheckupResult:
    """One evaluation of a policy in training.

    Attributes:
        step: The training step.
        scalars: For a logger: the mean readout, the failure rate, and the share of episodes that
            fail in each way. A key keeps its meaning, and once there is in every later checkup.
        sentence: The same in words, with the explanation of any drop.
        drop: The failed `gate` against the best earlier checkup, if this one found a new drop.
    """

    step: int
    scalars: dict[str, float]
    sentence: str
    drop: GateResult | None
    _memory: _Memory = field(repr=False)


def _frozen(policy: PolicySource, is_first: bool) -> PolicySource:
    """A network is copied when it is prepared. Anything else may hold weights that will change."""
    # What there is to note of how it is read was said the first time.
    _log.addFilter(only_once := lambda record: is_first)
    try:
        agent = load_agent(policy)
    finally:
        _log.removeFilter(only_once)
    with user_code.running("Copying the policy, to compare it with later ones,"):
        return agent if isinstance(agent, HookedMesaPolicy) else pickle.loads(packed(agent))


def _key(way: _Way) -> str:
    """Without thresholds, which move a little at each fit."""
    parts = [
        f"{way.signals.labels[c]} {'low' if below else 'high'}" for c, below, _ in way.rule.clauses
    ]
    return re.sub(r"[^\w-]+", "_", " ".join(["timeout"] * way.timed_out + parts))


def _by_way(
    modes: Modes, endings: Endings, known: Mapping[str, _Way]
) -> tuple[dict[str, float], dict[str, _Way]]:
    """Each way's share of the episodes, and all the ways so far. Earlier rules still name failures
    that are now too few to fit one to, and only a limit that ends the episode goes before them."""
    found = [(_Way(m.rule, modes.signals, m.timed_out), m) for m in modes.found if m.rule]
    limits = {_key(w): w for w, m in found if m.elsewhere < AT_A_LIMIT and not w.rule.clauses[1:]}
    ways, left, shares = dict(known) | limits, modes.failed.copy(), dict[str, float]()
    for key, way in [*limits.items(), *known.items(), *((_key(w), w) for w, _ in found)]:
        holds = way.rule.holds(np.nan_to_num(whole_table(way.signals, endings.last)))
        members = left & holds & (endings.timed_out == way.timed_out)
        if key in ways or members.sum() > holds[modes.failed].sum() / 2:
            shares[key], left = shares.get(key, 0) + members.mean(), left & ~members
            ways.setdefault(key, way)
    shares |= {
        "timeout": (left & endings.timed_out).mean(),
        "other": (left & ~endings.timed_out).mean(),
    }
    return {MODES + key: float(share) for key, share in shares.items()}, ways


def _seems_below(scores: Sample, earlier: Sample, tolerance: float) -> bool:
    is_far = (earlier - scores).mean() > tolerance * abs(earlier.mean())
    return bool(is_far) and differs(earlier, scores)


def checkup(
    policy: PolicySource,
    step: int,
    previous: CheckupResult | None = None,
    *,
    tolerance: float = 0.1,
    budget: int = 1000,
    explain: bool = True,
    failure: FailureSource = None,
    **options: Unpack[TrialOptions],
) -> CheckupResult:
    """Evaluate a policy in training: how often and how it fails, and whether it has got worse.

    It works on copies, and puts the global random streams back. A seeming drop from the best
    earlier checkup goes through `gate` on fresh seeds. The chance of any false one in a run is 5%.

    Args:
        policy: Whatever `evaluate` takes, with its present weights.
        step: The training step.
        previous: What the last call returned. Give every call the same keywords.
        tolerance: A drop is a loss of more than this share of the best mean's size.
        budget: The most episodes for testing a seeming drop.
        explain: Whether a drop is followed by a `diff`.
        failure: What counts as one, as for `evaluate`.
        **options: An environment other than the trainer's own instance, and the seeds, as for
            `Trial.of`. Episodes run in this process unless `jobs` says otherwise.

    Example:
        >>> checkup(lambda obs: 1, 0, env="CartPole-v1").scalars["failure_modes/pole_angle_low"]
        1.0
    """
    if options.get("observations") is not None:
        raise InputError(f"A checkup needs {option('env')}: a recording shows no behaviour.")
    check_shares(tolerance, ALPHA)
    options["jobs"], memory = options.get("jobs") or 1, previous._memory if previous else _Memory()
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with streams_put_back(), torch.random.fork_rng(devices):
        trial, [agent] = prepare_agents([_frozen(policy, previous is None)], options)
        trial.require_interval()
        check_count("The budget of episodes", budget, 4, 2 * MAX_SEEDS)
        trial, users = users_criterion(trial, failure)
        sign, readout, best, drop = direction_of(trial), trial.judged_on, memory.best, None
        if best and len(best.scores) != len(trial.seeds):
            raise InputError("Every checkup of a run needs the same seeds.")
        endings, modes = play_for_modes(agent, trial, users or memory.criterion)
        scores, mean = sign * endings.readouts[readout], float(endings.readouts[readout].mean())
        scalars = {f"checkup/{readout}": mean}
        said = [f"At step {step:,} the mean {readout} is {amounts(mean)[0]}."]
        if modes:
            shares, ways = _by_way(modes, endings, memory.ways)
            scalars |= {f"checkup/{RATE}": float(modes.failed.mean())} | shares
            memory = replace(memory, criterion=modes.criterion, ways=ways)
            said.append(modes.sentence())

        if best is None or scores.mean() >= best.scores.mean():
            memory = replace(memory, best=_Scored(step, agent, scores), tested=None)
        elif not _seems_below(scores, best.scores, tolerance):
            is_back = (best.scores - scores).mean() <= tolerance * abs(best.scores.mean())
            memory = replace(memory, tested=None) if is_back else memory
        elif memory.tested is None or _seems_below(scores, memory.tested, tolerance):
            memory = replace(memory, tested=scores, tests=memory.tests + 1)
            # The seeds that picked the best would make any drop from it look larger than it is.
            fresh = seeds_from(max(trial.seeds) + 1, trial.seeds)
            options["seeds"] = list(islice(fresh, min(len(trial.seeds), budget // 2)))
            options["seed_start"] = None
            found = gate(
                agent,
                best.agent,
                tolerance=tolerance,
                # These add up to ALPHA, however many there are.
                error_rate=ALPHA / (memory.tests * (memory.tests + 1)),
                budget=budget,
                explain=explain,
                failure=failure,
                names=(f"step {step:,}", f"step {best.step:,}"),
                **options,
            )
            if found.call == "fail":
                drop = found
                said.append(f"That is a real drop: {found.sentence.removeprefix('Failed: ')}")
            elif found.loss.value == 0 and not isinstance(agent, HookedMesaPolicy):
                said.append(
                    f"A drop from step {best.step:,} could not be confirmed: that policy now acts "
                    "as this one does. Pass an object that holds its weights, and not a global."
                )
            elif found.call == "undecided" and found.loss.value > found.allowed:
                [loss] = amounts(found.loss.value)
                said.append(
                    f"That may be a drop from step {best.step:,}: on fresh seeds it loses {loss}, "
                    f"which a larger {option('budget')} may confirm."
                )
    return CheckupResult(
        step, scalars | {"checkup/drop": float(bool(drop))}, " ".join(said), drop, memory
    )
