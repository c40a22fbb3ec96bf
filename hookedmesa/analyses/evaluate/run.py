"""Running a policy as it is."""

from dataclasses import replace
from pathlib import Path
from typing import Unpack, overload

from hookedmesa.analyses.common import describe_run, listed
from hookedmesa.analyses.evaluate.result import Evaluation, Evaluations
from hookedmesa.analyses.several import joined_runs
from hookedmesa.analyses.watch.playback import ShownAgent
from hookedmesa.analyses.watch.replays import by_seed, typical_replays
from hookedmesa.episodes.sweep import baseline
from hookedmesa.episodes.trial import TrialOptions, prepare_agents
from hookedmesa.errors import check_count
from hookedmesa.formats.sources import PolicySource
from hookedmesa.interventions.intervention import Agent, Intervened, unwrapped

MAX_POLICIES = 64


@overload
def evaluate(policy: str | Path | Agent, **options: Unpack[TrialOptions]) -> Evaluation: ...
@overload
def evaluate(policy: PolicySource, **options: Unpack[TrialOptions]) -> Evaluation | Evaluations: ...
def evaluate(policy: PolicySource, **options: Unpack[TrialOptions]) -> Evaluation | Evaluations:
    """Run a policy, and give each seed's readouts. Several also get their paired differences.

    Args:
        policy: Any agent, or a list of them: a bundled name, a file, a policy, an `Intervened` one,
            a live model, a function of one observation, or a class or an object that acts.
        **options: The environment and the seeds, as for `Trial.of`.

    Example:
        >>> evaluate("oracle", seeds=4).readouts["success"].tolist()
        [1.0, 1.0, 1.0, 1.0]
    """
    sources = listed(policy)
    check_count("The number of policies", len(sources), 1, MAX_POLICIES)
    trial, agents = prepare_agents(sources, options)
    if len(agents) > 1:
        trial.require_interval()
    results, players = [], list[ShownAgent]()
    for agent, readouts in [(agent, baseline(agent, trial)) for agent in agents]:
        role = "With its interventions." if unwrapped(agent)[1] else ""
        shown = agent if isinstance(agent, Intervened) else Intervened(agent, [], agent.info.name)
        scores = by_seed(trial.seeds, readouts[trial.judged_on])
        players.append(ShownAgent(shown, role, scores, len(players), marks=True))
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
    replays = typical_replays(trial, players)
    if len(results) == 1:
        return replace(results[0], replays=replays)
    return Evaluations(joined_runs(results), tuple(results), replays)
