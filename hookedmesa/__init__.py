"""Hooks, probes and closed-loop activation patching for reinforcement-learning policies."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import gymnasium

gymnasium.register("hookedmesa/ShadowField-v0", "hookedmesa.mesa.field.gym_env:ShadowFieldEnv")

# Names are imported on first use, so that reading saved results does not load torch.
_MODULES = {
    "formats.native": ["load_basis", "save_basis", "save_policy"],
    "envs.gym_adapter": ["GymEnvironment", "Trajectory"],
    "mesa.field.environment": ["ShadowField"],
    "episodes.record": ["Episodes"],
    "episodes.rollout": ["rollout"],
    "errors": ["InputError"],
    "analyses.ablate.run": ["ablate"],
    "analyses.evaluate.run": ["evaluate"],
    "analyses.inspect.run": ["inspect"],
    "matching.cache": ["match"],
    "analyses.patch.run": ["patch"],
    "analyses.probe.run": ["probe"],
    "analyses.patch.verdict": ["verdict"],
    "analyses.steer.run": ["steer"],
    "analyses.subspace.run": ["subspace"],
    "mesa.train": ["train", "train_zoo"],
    "mesa.changes.run": ["world_changes"],
    "mesa.zoo.listing": ["list_zoo"],
    "matching.similarity": ["linear_cka"],
    "features.basis": ["Basis"],
    "matching.symmetry": ["relabel"],
    "interventions.donors": ["Constant", "Live", "Replay", "Resample"],
    "interventions.edits": ["Add", "Replace", "ReplaceSubspace"],
    "interventions.intervention": ["Intervention"],
    "policy.cache": ["ActivationCache"],
    "policy.heads": ["ActionHead"],
    "policy.hook_point": ["HookPoint"],
    "policy.hooked_policy": ["HookedMesaPolicy"],
    "reports.page": ["report"],
    "mesa.field.path_picture": ["plot_trajectories"],
    "mesa.study.run": ["run_study"],
    "policy.variants": ["fine_tune"],
    "analyses.pairs": ["Pair"],
}
__all__ = [
    "ActionHead",
    "ActivationCache",
    "Add",
    "Basis",
    "Constant",
    "Episodes",
    "GymEnvironment",
    "HookPoint",
    "HookedMesaPolicy",
    "InputError",
    "Intervention",
    "Live",
    "Pair",
    "Replace",
    "ReplaceSubspace",
    "Replay",
    "Resample",
    "ShadowField",
    "Trajectory",
    "ablate",
    "evaluate",
    "fine_tune",
    "inspect",
    "linear_cka",
    "list_zoo",
    "load_basis",
    "match",
    "patch",
    "plot_trajectories",
    "probe",
    "relabel",
    "report",
    "rollout",
    "run_study",
    "save_basis",
    "save_policy",
    "steer",
    "subspace",
    "train",
    "train_zoo",
    "verdict",
    "world_changes",
]

if TYPE_CHECKING:
    from hookedmesa.analyses.ablate.run import ablate
    from hookedmesa.analyses.evaluate.run import evaluate
    from hookedmesa.analyses.inspect.run import inspect
    from hookedmesa.analyses.pairs import Pair
    from hookedmesa.analyses.patch.run import patch
    from hookedmesa.analyses.patch.verdict import verdict
    from hookedmesa.analyses.probe.run import probe
    from hookedmesa.analyses.steer.run import steer
    from hookedmesa.analyses.subspace.run import subspace
    from hookedmesa.envs.gym_adapter import GymEnvironment, Trajectory
    from hookedmesa.episodes.record import Episodes
    from hookedmesa.episodes.rollout import rollout
    from hookedmesa.errors import InputError
    from hookedmesa.features.basis import Basis
    from hookedmesa.formats.native import load_basis, save_basis, save_policy
    from hookedmesa.interventions.donors import Constant, Live, Replay, Resample
    from hookedmesa.interventions.edits import Add, Replace, ReplaceSubspace
    from hookedmesa.interventions.intervention import Intervention
    from hookedmesa.matching.cache import match
    from hookedmesa.matching.similarity import linear_cka
    from hookedmesa.matching.symmetry import relabel
    from hookedmesa.mesa.changes.run import world_changes
    from hookedmesa.mesa.field.environment import ShadowField
    from hookedmesa.mesa.field.path_picture import plot_trajectories
    from hookedmesa.mesa.study.run import run_study
    from hookedmesa.mesa.train import train, train_zoo
    from hookedmesa.mesa.zoo.listing import list_zoo
    from hookedmesa.policy.cache import ActivationCache
    from hookedmesa.policy.heads import ActionHead
    from hookedmesa.policy.hook_point import HookPoint
    from hookedmesa.policy.hooked_policy import HookedMesaPolicy
    from hookedmesa.policy.variants import fine_tune
    from hookedmesa.reports.page import report


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"hookedmesa.{module}"), name)
    raise AttributeError(f"module 'hookedmesa' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
