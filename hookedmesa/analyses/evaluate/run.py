"""Running a policy as it is."""

from typing import Unpack

from hookedmesa.analyses.common import Agent, describe_run
from hookedmesa.analyses.evaluate.result import Evaluation
from hookedmesa.envs.protocol import Controller
from hookedmesa.episodes.rollout import record
from hookedmesa.episodes.sweep import sweep
from hookedmesa.episodes.trial import Trial, TrialOptions, prepare
from hookedmesa.formats.sources import PolicySource, load_agent
from hookedmesa.interventions.intervention import Intervened


def evaluate(policy: PolicySource, **options: Unpack[TrialOptions]) -> Evaluation:
    """Run a policy, and give each seed's readouts.

    Args:
        policy: A bundled name, a file, a policy, an `Intervened` one, or a controller's name.
        **options: The environment and the seeds, as for `Trial.of`.

    Example:
        >>> evaluate("oracle", seeds=4).readouts["success"].tolist()
        [1.0, 1.0, 1.0, 1.0]
    """
    agent: Agent = policy if isinstance(policy, Intervened) else load_agent(policy)
    if isinstance(agent, Controller):
        trial = Trial.of(**options)
        readouts = record(agent, trial).readouts
    else:
        arm = agent.interventions if isinstance(agent, Intervened) else []
        trial, [ready] = prepare(
            [agent.policy if isinstance(agent, Intervened) else agent], options
        )
        [readouts] = sweep(ready, [arm], trial, label=f"Running {agent.info.name}")
        agent = agent if isinstance(agent, Intervened) else ready
    return Evaluation(describe_run([agent], trial), trial.env.name, trial.seeds, readouts)
