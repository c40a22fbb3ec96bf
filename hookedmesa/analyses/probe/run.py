"""`probe`: what can a linear map read from each layer?"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from hookedmesa.analyses import preparation
from hookedmesa.envs.protocol import Environment
from hookedmesa.envs.resolve import EnvSource
from hookedmesa.episodes.record import Episodes
from hookedmesa.episodes.rollout import rollout
from hookedmesa.errors import InputError, check_count
from hookedmesa.features.ridge import Probe, Split, Targets, fit_probes
from hookedmesa.features.targets import TargetFunction, as_rows, split_of
from hookedmesa.formats.sources import PolicySource, load_agent
from hookedmesa.mesa.field.controllers import CONTROLLERS, Controller
from hookedmesa.mesa.field.environment import ShadowField
from hookedmesa.mesa.training.networks import untrained_like
from hookedmesa.policy.fast_policy import FastPolicy
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.progress import track
from hookedmesa.reports.result import Result
from hookedmesa.stats.bootstrap import interval

PROBE_FILE = "axis-a-probe-accuracy.csv"
BEHAVIOUR_TARGET = "basin_pref_intervened"
OVERFIT_ABOVE = 0.15
SHUFFLED_ABOVE = 0.05
MAX_PROBE_SEEDS = 1024


@dataclass(repr=False)
class ProbeResult(Result):
    kind = "probe"
    run: dict[str, Any]
    cells: pd.DataFrame

    def tables(self) -> dict[str, pd.DataFrame]:
        return {PROBE_FILE: self.cells}


@dataclass(frozen=True)
class _Prober:
    """The rows of one policy's episodes, with their targets and their split."""

    episodes: Episodes
    targets: Targets
    split: Split

    def row(self, probe: Probe, on_input: Probe | None, untrained: Probe | None) -> dict[str, Any]:
        row = {"r2_train": probe.r2_train, "r2_shuffled": probe.r2_shuffled}
        series = {
            "r2_test": probe.r2_test,
            "delta_r2_vs_input": None if on_input is None else probe.r2_test - on_input.r2_test,
            "delta_r2_vs_untrained": None
            if untrained is None
            else probe.r2_test - untrained.r2_test,
        }
        for name, draws in series.items():
            draws = np.full(2, np.nan) if draws is None else draws
            low, high = interval(draws, self.split.test_episodes)
            row |= {name: draws[0], f"{name}_low": low, f"{name}_high": high}
        return row | {
            "r2_untrained": np.nan if untrained is None else untrained.r2_test[0],
            "overfit": bool(probe.r2_train - probe.r2_test[0] > OVERFIT_ABOVE),
            "shuffled_flag": probe.r2_shuffled > SHUFFLED_ABOVE,
            "n_samples": len(self.split.train),
        }

    def fit(self, features: torch.Tensor) -> dict[str, Probe]:
        return fit_probes(features.cpu().numpy(), self.targets, self.split)

    @torch.no_grad()
    def policy_rows(self, policy: HookedMesaPolicy) -> list[dict[str, Any]]:
        obs = policy.encoder.as_rows(self.episodes.observations[self.episodes.alive])
        # A discrete observation's number means nothing to a linear map; its one-hot code does.
        site = "input.obs" if policy.encoder.categories is None else "input.normalized"
        networks = [FastPolicy(policy), FastPolicy(untrained_like(policy))]
        values = [network.act(obs, stop=site) for network in networks]
        on_input = self.fit(values[0])
        rows = [{"layer": site, "feature": n} | self.row(p, p, None) for n, p in on_input.items()]
        with track(f"Probing {policy.info.name}", len(policy.hidden_layers)) as advance:
            for layer in policy.hidden_layers:
                values = [net.run(x, site, layer) for net, x in zip(networks, values, strict=True)]
                site, (trained, untrained) = layer, map(self.fit, values)
                rows += [
                    {"layer": layer, "feature": name}
                    | self.row(probe, on_input[name], untrained[name])
                    for name, probe in trained.items()
                ]
                advance(1)
        return rows

    def ceiling_rows(self) -> list[dict[str, Any]]:
        """The oracle's: position, goal, S and its gradient, the way to the goal and its length."""
        obs = self.episodes.observations[self.episodes.alive]
        to_goal = obs[:, 2:4] - obs[:, :2]
        probes = self.fit(torch.cat([obs, to_goal, to_goal.norm(dim=1, keepdim=True)], dim=1))
        return [
            {"layer": "privileged", "feature": n} | self.row(p, None, None)
            for n, p in probes.items()
        ]


def _prober(
    episodes: Episodes,
    env: Environment,
    own_targets: Mapping[str, TargetFunction] | None,
    include_behavior_target: bool,
    notes: list[str],
) -> _Prober:
    given: dict[str, Any] = env.probe_targets(episodes) if own_targets is None else {}
    given |= {name: function(episodes) for name, function in (own_targets or {}).items()}
    if include_behavior_target:
        if not isinstance(env, ShadowField):
            raise InputError("The behaviour target exists only on the shadow field.")
        given[BEHAVIOUR_TARGET] = episodes.readouts["old_basin_pref"]
    split, targets = split_of(episodes), as_rows(given, episodes)
    constant = [name for name, target in targets.items() if split.is_constant(target)]
    if constant:
        problem = f"The target {constant[0]!r} is constant over the training or the test episodes"
        if own_targets is not None or len(constant) == len(targets):
            raise InputError(f"{problem}, so R2 is undefined.")
        notes.append(f"{problem}, and is left out.")
    if not targets:
        raise InputError("Name at least one target.")
    return _Prober(episodes, {n: t for n, t in targets.items() if n not in constant}, split)


def probe(
    policies: PolicySource | list[PolicySource],
    *,
    targets: Mapping[str, TargetFunction] | None = None,
    include_behavior_target: bool = False,
    oracle: bool = True,
    env: EnvSource = None,
    observations: preparation.Observations = None,
    seeds: int | None = None,
    seed_start: int | None = None,
    device: str = "cpu",
) -> ProbeResult:
    """Fit ridge probes on the input and each hidden layer, beside an untrained network's.

    `targets` maps names to functions of the `Episodes`, and replaces the environment's own.
    With those, on the shadow field, `oracle` adds the oracle's ceiling row.
    """
    loaded = [load_agent(source) for source in preparation.listed(policies)]
    agents = [
        a if isinstance(a, Controller) else preparation.ready_policy(a, device) for a in loaded
    ]
    if CONTROLLERS["hand-coded"] in agents:
        raise InputError("The hand-coded controller has no layers to probe.")
    networks = [agent for agent in agents if isinstance(agent, HookedMesaPolicy)]
    environment = preparation.choose_environment(env, observations, networks)
    slate = environment.slate(seeds, seed_start)
    check_count("The number of seeds for probes", len(slate), 1, MAX_PROBE_SEEDS)
    if oracle and targets is None and isinstance(environment, ShadowField) and agents == networks:
        agents.append(CONTROLLERS["oracle"])
    notes: list[str] = []
    rows = []
    for agent, name in zip(
        agents, preparation.distinct([a.info.name for a in agents]), strict=True
    ):
        episodes = rollout(agent, slate, env=environment)
        prober = _prober(episodes, environment, targets, include_behavior_target, notes)
        found = (
            prober.ceiling_rows() if isinstance(agent, Controller) else prober.policy_rows(agent)
        )
        rows += [{"policy": name} | row for row in found]
    if include_behavior_target:
        notes.append(
            f"{BEHAVIOUR_TARGET} follows from where the goal is, so the oracle decodes it too, and "
            "it says nothing of a preference."
        )
    run = preparation.describe_run(agents, environment, slate, notes, device=device)
    return ProbeResult(run, pd.DataFrame(rows))
