"""Probing policies on their own episodes."""

from collections.abc import Mapping, Sequence
from typing import Unpack

import pandas as pd

from hookedmesa.analyses.common import describe_run, distinct, listed
from hookedmesa.analyses.probe.fitting import MOST_FEATURES, Prober, is_pooled
from hookedmesa.analyses.probe.result import ProbeResult
from hookedmesa.envs.protocol import Controller, Environment
from hookedmesa.envs.record import Episodes
from hookedmesa.episodes.rollout import record
from hookedmesa.episodes.trial import TrialOptions, prepare
from hookedmesa.errors import InputError, check_count
from hookedmesa.features.targets import TargetFunction, as_rows, split_of
from hookedmesa.formats.sources import PolicySource, load_agent
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import MEMORY, Site

MAX_PROBE_SEEDS = 1024


def _prober(
    episodes: Episodes,
    env: Environment,
    own_targets: Mapping[str, TargetFunction] | None,
    with_outcome: bool,
    notes: list[str],
) -> Prober:
    given: dict[str, object] = {**env.probe_targets(episodes)} if own_targets is None else {}
    given |= {name: function(episodes) for name, function in (own_targets or {}).items()}
    if with_outcome and env.outcome_target is not None:
        given[env.outcome_target.name] = episodes.readouts[env.outcome_target.readout]
        notes.append(env.outcome_target.caveat)
    split, targets = split_of(episodes, env), as_rows(given, episodes)
    constant = [name for name, target in targets.items() if split.is_constant(target)]
    if constant:
        problem = f"The target {constant[0]!r} is constant over the training or the test episodes"
        if own_targets is not None or len(constant) == len(targets):
            raise InputError(f"{problem}, so R2 is undefined.")
        notes.append(f"{problem}, and is left out.")
    if not targets:
        raise InputError("Name at least one target.")
    return Prober(episodes, {n: t for n, t in targets.items() if n not in constant}, split)


def _sites(policy: HookedMesaPolicy, layers: Sequence[str] | None) -> list[Site]:
    if layers is None:
        critic = [] if policy.critic_wiring is None else policy.critic_wiring.hidden
        layers = [*[MEMORY] * policy.has_memory, *policy.hidden_layers, *critic]
    return [
        policy.site(name) for name in dict.fromkeys([layers] if isinstance(layers, str) else layers)
    ]


def probe(
    policies: PolicySource | list[PolicySource],
    *,
    targets: Mapping[str, TargetFunction] | None = None,
    layers: Sequence[str] | None = None,
    include_behavior_target: bool = False,
    oracle: bool = True,
    **options: Unpack[TrialOptions],
) -> ProbeResult:
    """Fit ridge probes on the input and on each layer, beside an untrained network's.

    Args:
        policies: One or several, each a bundled name, a file or a policy.
        targets: Functions of the `Episodes` by name, in place of the environment's own.
        layers: Any sites. By default the memory and the hidden layers, the critic's too.
        include_behavior_target: Whether to decode how each episode ends, where that is defined.
        oracle: Whether to add the ceiling row of an environment that has an oracle.
        **options: The environment and the seeds, as for `Trial.of`.

    Example:
        >>> result = probe("small-reward", layers=["net.3"], oracle=False, seeds=8)
        >>> result.to_frame()["layer"].unique().tolist()
        ['input.obs', 'net.3']
    """
    loaded = [load_agent(source) for source in listed(policies)]
    trial, networks = prepare([a for a in loaded if not isinstance(a, Controller)], options)
    env, ready = trial.env, iter(networks)
    check_count("The number of seeds for probes", len(trial.seeds), 1, MAX_PROBE_SEEDS)
    if include_behavior_target and env.outcome_target is None:
        raise InputError(f"{env.name} defines no behaviour target.")
    agents = [agent if isinstance(agent, Controller) else next(ready) for agent in loaded]
    if oracle and targets is None and agents == networks and not trial.sample:
        agents += filter(None, [env.ceiling()])
    sites = {network: _sites(network, layers) for network in networks}
    notes = [
        f"Sites of more than {MOST_FEATURES:,} values were averaged over neighbouring positions."
    ] * any(is_pooled(site) for own in sites.values() for site in own)
    rows = []
    for agent, name in zip(agents, distinct([agent.info.name for agent in agents]), strict=True):
        prober = _prober(record(agent, trial), env, targets, include_behavior_target, notes)
        if isinstance(agent, Controller):
            rows += [{"policy": name} | row for row in prober.ceiling_rows(agent)]
        else:
            rows += [{"policy": name} | row for row in prober.policy_rows(agent, sites[agent])]
    return ProbeResult(describe_run(agents, trial, notes), pd.DataFrame(rows))
