"""Listing what was understood of a policy."""

from typing import Unpack

import pandas as pd

from hookedmesa.analyses.common import describe_policy
from hookedmesa.analyses.inspect.result import Facts, Inspection
from hookedmesa.episodes.trial import Trial, TrialOptions
from hookedmesa.formats.sources import PolicySource, load_policy
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.reports.run import Run


def _hook_points(policy: HookedMesaPolicy) -> pd.DataFrame:
    if not policy.knows_sites:
        unknown = {"module": "", "width": 0, "shape": "", "parameters": 0, "hidden_layer": False}
        return pd.DataFrame({"hook_point": name} | unknown for name in policy.hook_dict)
    return pd.DataFrame(
        {
            "hook_point": site.name,
            "module": site.module,
            "width": site.units,
            "shape": "×".join(map(str, site.shape)),
            "parameters": site.parameters,
            "hidden_layer": site.name in policy.wiring.hidden,
            "cuts": site.cuts,
        }
        for site in policy.sites.values()
    )


def inspect(policy: PolicySource, **options: Unpack[TrialOptions]) -> Inspection:
    """A policy's format, sites, normaliser and head.

    Args:
        policy: A bundled name, a file or a policy.
        **options: An `env` or `observations` to check it against, and to take shapes from.

    Example:
        >>> inspect("small-reward").facts.parameters
        4738
    """
    loaded = load_policy(policy)
    if any(value is not None for value in options.values()):
        loaded = Trial.of(loaded, **options).fitted(loaded)
    described, notes = describe_policy(loaded), loaded.info.notes
    if not loaded.knows_sites:
        notes += ("The shapes of its sites depend on its observations, and it has seen none.",)
    facts = Facts(
        *(described.name, described.format, described.source, described.sha256),
        normalizer=described.normalizer,
        head=str(loaded.head),
        distribution=None if loaded.distribution is None else type(loaded.distribution).__name__,
        memory=None if loaded.memory is None else len(loaded.memory.initial),
        environment=None if loaded.info.environment is None else loaded.info.environment.id,
        critic=loaded.critic is not None,
        parameters=sum(weights.numel() for weights in loaded.net.parameters()),
    )
    run = Run((described,), {}, notes, loaded.info.inputs)
    is_placed = any((options.get("env"), facts.environment, loaded.info.tier))
    return Inspection(run, facts, _hook_points(loaded), is_placed)
