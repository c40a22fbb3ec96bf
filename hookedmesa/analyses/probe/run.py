"""Probing policies on their own episodes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Unpack

import pandas as pd
from torch import Tensor

from hookedmesa.analyses.common import describe_run, listed, site_to_edit
from hookedmesa.analyses.probe.concepts import Concepts, TargetSource, probe_direction
from hookedmesa.analyses.probe.fitting import MOST_FEATURES, Prober, is_pooled
from hookedmesa.analyses.probe.result import NextStep, ProbeResult, next_steps
from hookedmesa.directions.basis import Basis
from hookedmesa.directions.probes import unshared
from hookedmesa.directions.targets import split_of
from hookedmesa.episodes.rollout import record
from hookedmesa.episodes.trial import TrialOptions, prepare
from hookedmesa.errors import InputError, check_count
from hookedmesa.formats.sources import PolicySource, load_agent
from hookedmesa.policy.controllers import Controller
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.names import distinct
from hookedmesa.policy.sites import MEMORY, Site
from hookedmesa.policy.trees import leaves

MAX_PROBE_SEEDS = 1024
MAX_TARGETS = 256
Wanted = Mapping[str, TargetSource] | Sequence[str] | str | None


def _by_name(targets: Wanted) -> dict[str, TargetSource] | None:
    if targets is None:
        return None
    if not isinstance(targets, Mapping):
        names = listed(targets) if targets else []
        if not all(isinstance(name, str) for name in names):
            raise InputError('A function needs a name: pass targets={"name": function}.')
        targets = dict(zip(names, names, strict=True))
    check_count("The number of targets", len(targets), 1, MAX_TARGETS)
    return dict(targets)


def _prober(
    concepts: Concepts, wanted: Mapping[str, TargetSource] | None, outcome: bool, nonlinear: bool
) -> Prober:
    episodes, env, notes = concepts.episodes, concepts.env, concepts.notes
    sources: dict[str, TargetSource] = {**(wanted or {name: name for name in concepts.defaults})}
    if outcome and (ending := env.probing.outcome) is not None:
        sources[ending.name] = lambda episodes: episodes.readouts[ending.readout]
        notes.append(ending.caveat)
    split = split_of(episodes, env)
    targets = {name: concepts.target(source, name) for name, source in sources.items()}
    constant = [name for name, t in targets.items() if split.only(t.known).is_constant(t.values)]
    if constant:
        problem = f"The target {constant[0]!r} is constant over the training or the test episodes"
        if wanted is not None or len(constant) == len(targets):
            raise InputError(f"{problem}, so it has no score. If it is rare, use more seeds.")
        where = "Constant over the training or the test episodes"
        notes.append(f"{where}, and so left out: {', '.join(constant)}.")
    kept = {name: target for name, target in targets.items() if name not in constant}
    for name, target in kept.items():
        if target.labels is not None and (
            lone := unshared(target.labels, split.only(target.known))
        ):
            notes.append(
                f"The training and the test episodes do not share {lone} of the classes of {name}, "
                "so its accuracy leaves those out."
            )
    named = [n for n in kept if isinstance(sources[n], str) and sources[n] not in concepts.defaults]
    return Prober(episodes, kept, split, nonlinear, named)


def _sites(policy: HookedMesaPolicy, layers: Sequence[str] | None) -> list[Site]:
    if layers is None:
        critic = [] if policy.critic_wiring is None else policy.critic_wiring.hidden
        layers = [*([MEMORY] if policy.has_memory else []), *policy.hidden_layers, *critic]
    return [
        policy.site(name) for name in dict.fromkeys([layers] if isinstance(layers, str) else layers)
    ]


def probe(
    policies: PolicySource | list[PolicySource],
    *,
    targets: Wanted = None,
    layers: Sequence[str] | None = None,
    nonlinear: bool = False,
    include_behavior_target: bool = False,
    oracle: bool = True,
    **options: Unpack[TrialOptions],
) -> ProbeResult:
    """Fit probes on the input and on each layer, beside an untrained network's.

    Args:
        policies: One or several, each a bundled name, a file or a policy.
        targets: In place of the environment's own: `info:KEY`, `obs:CHANNEL`, `value` or
            `module:callable`; or a dict of those, or of functions of the `Episodes`. Text, truth
            values and integers are classes, unless `:number` follows the name.
        layers: Any sites. By default the memory and the hidden layers, the critic's too.
        nonlinear: Whether to fit a small network too, beside a control task.
        include_behavior_target: Whether to decode how each episode ends, where that is defined.
        oracle: Whether to add the ceiling row of an environment that has an oracle.
        **options: The environment and the seeds, as for `Trial.of`.

    Example:
        >>> result = probe("small-reward", layers=["net.3"], oracle=False, seeds=8)
        >>> result.to_frame()["layer"].unique().tolist()
        ['input.obs', 'net.3']
    """
    wanted = _by_name(targets)
    loaded = [load_agent(source) for source in listed(policies)]
    trial, networks = prepare([a for a in loaded if not isinstance(a, Controller)], options)
    env, ready = trial.env, iter(networks)
    check_count("The number of seeds for probes", len(trial.seeds), 1, MAX_PROBE_SEEDS)
    if include_behavior_target and env.probing.outcome is None:
        raise InputError(f"{env.name} defines no behaviour target.")
    agents = [agent if isinstance(agent, Controller) else next(ready) for agent in loaded]
    if oracle and targets is None and agents == networks and not trial.sample:
        agents += filter(None, [env.probing.ceiling])
    sites = {network: _sites(network, layers) for network in networks}
    notes = []
    if any(is_pooled(site) for own in sites.values() for site in own):
        pooled = f"Sites of more than {MOST_FEATURES:,} values"
        notes.append(f"{pooled} were averaged over neighbouring positions.")
    rows, steps = [], list[NextStep]()
    names = distinct([agent.info.name for agent in agents])
    for position, agent in enumerate(agents):
        policy = None if isinstance(agent, Controller) else agent
        concepts = Concepts(record(agent, trial), env, policy, notes)
        readings = filter(Tensor.is_floating_point, leaves(concepts.episodes.observations))
        if not all(part.isfinite().all() for part in readings):
            notes.append("Probes see a NaN or infinite reading as its mean, with a flag beside it.")
        prober = _prober(concepts, wanted, include_behavior_target, nonlinear)
        if isinstance(agent, Controller):
            own = prober.ceiling_rows(agent)
        else:
            own = prober.policy_rows(agent, sites[agent])
            sources = wanted or {name: name for name in concepts.defaults}
            specs = {name: spec for name, spec in sources.items() if isinstance(spec, str)}
            steps += list(next_steps(position, own, specs, prober.targets))[: None if wanted else 1]
        rows += [{"policy": names[position]} | row for row in own]
    return ProbeResult(describe_run(agents, trial, notes), pd.DataFrame(rows), tuple(steps))


def concept_direction(
    policy: PolicySource,
    target: TargetSource,
    *,
    layer: str | None = None,
    **options: Unpack[TrialOptions],
) -> Basis:
    """How a layer moves with a target, as a direction for `steer`, `ablate` and `export`.

    It is fitted on seeds other than those on which they score, given the same options.

    Args:
        policy: A bundled name, a file or a policy.
        target: A function of the `Episodes`, or a name that `probe` takes.
        layer: Any site of the actor. By default, the last hidden layer.
        **options: The environment and the seeds, as for `Trial.of`.

    Example:
        >>> concept_direction("small-reward", lambda run: run.observations[..., 0], seeds=8).rank
        1
    """
    trial, [ready] = prepare([policy], options)
    site, (_, fitting) = site_to_edit(ready, layer), trial.held_out()
    return replace(probe_direction(ready, site, fitting, target), layer=site.name)
