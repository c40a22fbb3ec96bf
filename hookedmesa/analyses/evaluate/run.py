"""Running a policy as it is."""

from dataclasses import replace
from pathlib import Path
from typing import Unpack, overload

from hookedmesa.analyses.common import Agent, describe_run, listed
from hookedmesa.analyses.evaluate.result import Evaluation, Evaluations
from hookedmesa.analyses.several import joined_runs
from hookedmesa.analyses.watch.casting import by_seed, typical_replays
from hookedmesa.analyses.watch.take import Player
from hookedmesa.envs.protocol import Controller
from hookedmesa.episodes.rollout import record
from hookedmesa.episodes.sweep import sweep
from hookedmesa.episodes.trial import TrialOptions, prepare
from hookedmesa.errors import check_count
from hookedmesa.formats.sources import PolicySource, load_agent
from hookedmesa.interventions.intervention import Intervened
from hookedmesa.policy.hooked_policy import HookedMesaPolicy

MAX_POLICIES = 64


@overload
def evaluate(policy: str | Path | Agent, **options: Unpack[TrialOptions]) -> Evaluation: ...
@overload
def evaluate(policy: PolicySource, **options: Unpack[TrialOptions]) -> Evaluation | Evaluations: ...
def evaluate(policy: PolicySource, **options: Unpack[TrialOptions]) -> Evaluation | Evaluations:
    """Run a policy, and give each seed's readouts. Several also get their paired differences.

    Args:
        policy: A bundled name, a file, a policy, an `Intervened` one, or a controller's name; or
            a list of them.
        **options: The environment and the seeds, as for `Trial.of`.

    Example:
        >>> evaluate("oracle", seeds=4).readouts["success"].tolist()
        [1.0, 1.0, 1.0, 1.0]
    """
    sources = listed(policy)
    check_count("The number of policies", len(sources), 1, MAX_POLICIES)
    agents: list[Agent] = [s if isinstance(s, Intervened) else load_agent(s) for s in sources]
    drivers = [agent.policy if isinstance(agent, Intervened) else agent for agent in agents]
    trial, networks = prepare([d for d in drivers if isinstance(d, HookedMesaPolicy)], options)
    if len(agents) > 1:
        trial.require_interval()
    results, players, trial = [], list[Player](), trial.taped()
    for agent in agents:
        if isinstance(agent, Controller):
            readouts = record(agent, trial).readouts
        else:
            ready, arm = (
                networks.pop(0),
                agent.interventions if isinstance(agent, Intervened) else [],
            )
            agent = agent if isinstance(agent, Intervened) else ready
            [readouts] = sweep(ready, [arm], trial, label=f"Running {agent.info.name}")
            role = "With its interventions." if arm else ""
            scores = by_seed(trial.seeds, readouts[trial.judged_on])
            shown = Intervened(ready, arm, agent.info.name)
            players.append(Player(shown, role, scores, len(players), marks=True))
        run = describe_run([agent], trial)
        results.append(
            Evaluation(
                run,
                trial.env.name,
                trial.seeds,
                readouts,
                judged_on=trial.judged_on,
                direction=trial.direction(),
            )
        )
    remark = " Controllers are not shown." if len(players) < len(agents) else ""
    replays = typical_replays(trial, players, remark)
    if len(results) == 1:
        return replace(results[0], replays=replays)
    return Evaluations(joined_runs(results), tuple(results), replays)
