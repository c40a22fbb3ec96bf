"""What every experiment does first: ready its policies, choose its environment, describe itself."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from hookedmesa.analyses.pairs import Pair
from hookedmesa.envs.protocol import Environment
from hookedmesa.envs.recorded import RecordedObservations
from hookedmesa.envs.resolve import EnvSource, resolve_environment
from hookedmesa.episodes.rollout import rollout
from hookedmesa.errors import InputError, unknown_name
from hookedmesa.formats.arrays import read_array
from hookedmesa.formats.sources import PolicySource, load_policy
from hookedmesa.mesa.field.controllers import Controller
from hookedmesa.policy.devices import resolve_device
from hookedmesa.policy.hooked_policy import HookedMesaPolicy

Observations = str | Path | np.ndarray | None


def ready_policy(source: PolicySource, device: str) -> HookedMesaPolicy:
    """A private copy on `device`, so that the caller's policy stays as it is."""
    policy = load_policy(source)
    if any(point.attachments for point in policy.hook_points()):
        raise InputError(
            f"{policy.info.name} has hooks attached, which this analysis would leave out. "
            "Call reset_hooks(including_permanent=True) first."
        )
    if not all(parameter.isfinite().all() for parameter in policy.parameters()):
        raise InputError(f"The weights of {policy.info.name} hold NaN or infinite values.")
    return copy.deepcopy(policy).to(resolve_device(device)).eval()


def ready_pair(pair: Pair, device: str) -> Pair:
    protected, collapsed = (ready_policy(side, device) for side in (pair.protected, pair.collapsed))
    return replace(pair, protected=protected, collapsed=collapsed)


def listed(sources: Any) -> list[Any]:
    """One source or several, as a list that is not empty."""
    found = list(sources) if isinstance(sources, list | tuple) else [sources]
    if not found:
        raise InputError("Name at least one policy.")
    return found


def distinct(names: Sequence[str]) -> list[str]:
    """`names`, numbered where they repeat."""
    folded = [name.strip().casefold() for name in names]
    return [f"{n} ({i + 1})" if folded.count(folded[i]) > 1 else n for i, n in enumerate(names)]


def choose_environment(
    env: EnvSource, observations: Observations, policies: Sequence[HookedMesaPolicy]
) -> Environment:
    if observations is None:
        environment = resolve_environment(env)
        for policy in policies:
            environment.check_fits(policy)
        return environment
    if env is not None:
        raise InputError("Pass --env or --observations, not both.")
    if isinstance(observations, str | Path):
        observations = read_array(Path(observations), ("observations", "obs"))
    return RecordedObservations(np.asarray(observations), policies)


def check_comparable(readout: str | None, env: Environment, seeds: list[int]) -> None:
    if readout is not None and readout not in env.judging.judged:
        raise unknown_name("readout", readout, env.judging.judged)
    if len(seeds) < 2:
        raise InputError("Comparing behaviour needs at least 2 seeds, to give an interval.")


def hidden_layer(policy: HookedMesaPolicy, layer: str | None) -> str:
    """`layer` if it is a hidden layer; the last one by default."""
    if not policy.hidden_layers:
        raise InputError(f"{policy.info.name} has no hidden layer.")
    if layer is not None and layer not in policy.hidden_layers:
        raise unknown_name("hidden layer", layer, policy.hidden_layers)
    return layer or policy.hidden_layers[-1]


def visited_observations(
    policies: Sequence[HookedMesaPolicy], env: Environment, seeds: list[int], most: int = 16384
) -> Float[Tensor, "row obs"]:
    """The states that the policies pass through, thinned evenly to at most `most`."""
    runs = [rollout(policy, seeds, env=env) for policy in policies]
    rows = torch.cat([episodes.observations[episodes.alive] for episodes in runs])
    kept = torch.linspace(0, len(rows) - 1, min(most, len(rows)), dtype=torch.float64).long()
    return policies[0].encoder.as_rows(rows[kept])


@torch.no_grad()
def activations(
    policy: HookedMesaPolicy, observations: Shaped[Tensor, "row obs"], site: str
) -> Float[Tensor, "row unit"]:
    return torch.cat(
        [policy.run_with_cache(rows, site)[1][site] for rows in observations.split(2048)]
    )


def describe_policy(policy: HookedMesaPolicy | Controller) -> dict[str, Any]:
    info = policy.info
    described = {
        name: getattr(info, name) for name in ("name", "tier", "format", "source", "sha256")
    }
    if isinstance(policy, HookedMesaPolicy):
        described |= {"fingerprint": policy.fingerprint(), "normalizer": str(policy.encoder)}
    return described | {"provenance": info.provenance, "notes": list(info.notes)}


def describe_run(
    policies: Sequence[HookedMesaPolicy | Controller],
    env: Environment,
    seeds: list[int],
    notes: Sequence[str] = (),
    **settings: Any,
) -> dict[str, Any]:
    common = {"env": env.settings(), "seeds": len(seeds), "seed_start": seeds[0]}
    return {
        "policies": [describe_policy(policy) for policy in policies],
        "settings": common | settings,
        "notes": [*env.notes, *notes],
    }
