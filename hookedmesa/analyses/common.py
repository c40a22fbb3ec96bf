"""What analyses share: choosing a layer, describing a run, and tables of several policies."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from gymnasium import spaces
from jaxtyping import Float

from hookedmesa.envs.protocol import Drawn, Picture
from hookedmesa.envs.recorded import RecordedObservations
from hookedmesa.episodes.rollout import record
from hookedmesa.episodes.trial import Trial
from hookedmesa.errors import InputError
from hookedmesa.interventions.intervention import Agent, Intervened, members, network_of, weights_in
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.names import distinct
from hookedmesa.policy.sites import ACTION, Site, is_critics
from hookedmesa.reports.document import Block, table
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import PolicyRecord, Run

DRAWN_SEEDS = 4
QUICK_STEP_SECONDS, WEIGHTS_PER_STEP = 1e-4, 800_000
Own = TypeVar("Own", bound=Result)


def listed(sources: Any) -> list[Any]:
    """One source or several, as a list that is not empty."""
    found = list(sources) if isinstance(sources, list | tuple) else [sources]
    if not found:
        raise InputError("Name at least one policy.")
    return found


def default_steps(agent: Agent, trial: Trial, usual: int) -> int:
    """`usual` for a small network in a quick simulator. No clock has a say, so that the same
    command gives the same answer on any machine."""
    cost = max(1.0, trial.env.stepping.seconds / QUICK_STEP_SECONDS)
    return int(round(usual / (cost + max(0, weights_in([agent]) / WEIGHTS_PER_STEP - 0.25)), -3))


def action_scales(trial: Trial) -> Float[np.ndarray, " _part"]:
    """Each action's range as a part of the widest, or a wide one would drown the others."""
    space = trial.env.action_space
    if not (isinstance(space, spaces.Box) and space.is_bounded()):
        return np.ones(1)
    ranges = (space.high.astype(float) - space.low).ravel()
    return ranges / ranges.max() if ranges.all() else np.ones(1)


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
    described = PolicyRecord(info.name, info.tier, info.format, info.source, info.sha256)
    described = replace(described, provenance=info.provenance, notes=info.notes)
    if not isinstance(agent, HookedMesaPolicy):
        return described
    hidden = len(agent.hidden_layers) if agent.knows_sites else None
    return replace(
        described,
        fingerprint=agent.fingerprint(),
        normalizer=str(agent.encoder),
        hidden_layers=hidden,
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
    if trial.sample:
        remarks.append("Actions were sampled, with each seed's own random stream.")
    said = tuple(dict.fromkeys([*env.notes, *remarks, *trial.notes, *notes]))
    read = [*inputs, *(path for each in agents for m in members(each) for path in m.info.inputs)]
    if isinstance(env, RecordedObservations) and env.file:
        read.append(env.file)
    files = tuple(str(Path(path).resolve()) for path in read)
    return Run(tuple(map(describe_policy, agents)), common | settings, said, files)


def is_named_after_its_task(name: str, run: Run) -> bool:
    """As a zoo's files are. A sentence then does better to say "the policy"."""
    env: Any = run.settings["env"]
    return bool(name.partition("-v")[0] == env["name"].partition("-v")[0])


def by_name(results: Sequence[Own]) -> dict[str, Own]:
    names = Run(tuple(each.run.policies[0] for each in results)).names
    return dict(zip(names, results, strict=True))


def by_policy(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """One table, with a first column for the policy."""
    return pd.concat(tables, names=["policy"]).reset_index(0).reset_index(drop=True)


def joined_runs(results: Sequence[Result]) -> Run:
    """The policies come first, in order, even if one repeats. Settings are those that all share."""
    run, own = Run.joined(each.run for each in results), [each.run.policies[0] for each in results]
    shared = {k: v for k, v in run.settings.items() if all(r.run.settings[k] == v for r in results)}
    others = [policy for policy in run.policies if policy not in own]
    return replace(run, policies=(*own, *others), settings=shared)


def table_of(
    title: str, rows: Sequence[Mapping[str, object]], terms: Mapping[str, str] | None = None
) -> Block:
    """Each row names its columns. One that is blank in every row is left out."""
    header = [name for name in rows[0] if any(row[name] != "" for row in rows)]
    return table(title, header, ([row[name] for name in header] for row in rows), terms)
