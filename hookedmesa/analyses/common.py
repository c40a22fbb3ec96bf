"""What analyses share: naming things, choosing a layer, and describing a run."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from hookedmesa.envs.protocol import Drawn, Picture
from hookedmesa.envs.recorded import RecordedObservations
from hookedmesa.episodes.rollout import record
from hookedmesa.episodes.trial import Trial
from hookedmesa.errors import InputError
from hookedmesa.interventions.intervention import Agent, Intervened, network_of
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.names import distinct
from hookedmesa.policy.sites import ACTION, Site, is_critics
from hookedmesa.reports.run import PolicyRecord, Run

DRAWN_SEEDS = 4


def listed(sources: Any) -> list[Any]:
    """One source or several, as a list that is not empty."""
    found = list(sources) if isinstance(sources, list | tuple) else [sources]
    if not found:
        raise InputError("Name at least one policy.")
    return found


def site_to_edit(policy: HookedMesaPolicy, layer: str | None) -> Site:
    """`layer`, if editing it can change the actions. By default, the last hidden layer."""
    if layer is None and not policy.hidden_layers:
        raise InputError(f"{policy.info.name} has no hidden layer.")
    site = policy.site(policy.hidden_layers[-1] if layer is None else layer)
    if is_critics(site.name):
        raise InputError(
            f"{site.name} belongs to the critic, so no edit of it changes behaviour. To see its "
            "effect on the value, use rollout with interventions= and names_filter='value'."
        )
    if not site.feeds_action:
        raise InputError(f"The action does not depend on {site.name}, so no edit of it can matter.")
    if site.name == ACTION and policy.head.discrete:
        raise InputError("A discrete action is a choice, not a vector. Edit its logits instead.")
    return site


def pictures_of(runs: Sequence[Intervened], trial: Trial) -> dict[str, Picture]:
    """The first few episodes of each, where the environment can draw them."""
    if not isinstance(trial.env, Drawn):
        return {}
    drawn, names = trial.on(trial.seeds[:DRAWN_SEEDS]), distinct([run.name for run in runs])
    episodes = [record(run, drawn) for run in runs]
    return {"trajectories": trial.env.picture(dict(zip(names, episodes, strict=True)))}


def describe_policy(agent: Agent) -> PolicyRecord:
    info = agent.info
    return PolicyRecord(
        *(info.name, info.tier, info.format, info.source, info.sha256),
        fingerprint=agent.fingerprint() if isinstance(agent, HookedMesaPolicy) else None,
        normalizer=str(agent.encoder) if isinstance(agent, HookedMesaPolicy) else None,
        provenance=info.provenance,
        notes=info.notes,
        hidden_layers=len(agent.hidden_layers)
        if isinstance(agent, HookedMesaPolicy) and agent.knows_sites
        else None,
    )


def describe_run(
    agents: Sequence[Agent],
    trial: Trial,
    notes: Iterable[str] = (),
    inputs: Iterable[str | Path] = (),
    **settings: object,
) -> Run:
    """Call it after the episodes, when the environment knows all that it has to note."""
    env, seeds = trial.env, trial.seeds
    common = {"env": env.settings(), "seeds": len(seeds), "seed_start": seeds[0]}
    if seeds != list(range(seeds[0], seeds[0] + len(seeds))):
        common["seed_list"] = seeds
    common |= {"sample": trial.sample, "device": str(trial.device)}
    remarks = [remark for each in map(network_of, agents) if each for remark in env.remarks(each)]
    sampled = ["Actions were sampled, with each seed's own random stream."]
    read = [*inputs, *(path for agent in agents for path in agent.info.inputs)]
    read += [env.file] if isinstance(env, RecordedObservations) and env.file else []
    return Run(
        tuple(map(describe_policy, agents)),
        common | settings,
        tuple(
            dict.fromkeys(
                [*env.notes, *remarks, *(sampled if trial.sample else ()), *trial.notes, *notes]
            )
        ),
        tuple(str(Path(path).resolve()) for path in read),
    )
