"""Hooks, probes and closed-loop activation patching for reinforcement-learning policies."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import gymnasium

gymnasium.register("hookedmesa/ShadowField-v0", "hookedmesa.envs.field_gym:ShadowFieldEnv")

# Names are imported on first use, so that reading saved results does not load torch.
_MODULES = {
    "checkpoints.native": ["load_basis", "save_basis", "save_policy"],
    "envs.gym_adapter": ["GymEnvironment", "Trajectory"],
    "envs.shadow_field": ["ShadowField"],
    "episodes.record": ["Episodes"],
    "episodes.rollout": ["rollout"],
    "errors": ["InputError"],
    "experiments.ablation": ["ablate"],
    "experiments.evaluation": ["evaluate"],
    "experiments.inspection": ["inspect"],
    "experiments.matchings": ["match"],
    "experiments.patching": ["patch"],
    "experiments.probing": ["probe"],
    "experiments.saved_verdict": ["verdict"],
    "experiments.steering": ["steer"],
    "experiments.subspace_patching": ["subspace"],
    "experiments.training": ["train", "train_zoo"],
    "experiments.world_changes": ["world_changes"],
    "experiments.zoo_listing": ["list_zoo"],
    "geometry.similarity": ["linear_cka"],
    "geometry.subspace": ["Basis"],
    "geometry.symmetry": ["relabel"],
    "interventions.donors": ["Constant", "Live", "Replay", "Resample"],
    "interventions.edits": ["Add", "Replace", "ReplaceSubspace"],
    "interventions.intervention": ["Intervention"],
    "policy.cache": ["ActivationCache"],
    "policy.heads": ["ActionHead"],
    "policy.hook_point": ["HookPoint"],
    "policy.hooked_policy": ["HookedMesaPolicy"],
    "reports.page": ["report"],
    "reports.trajectories": ["plot_trajectories"],
    "study.run": ["run_study"],
    "training.planted": ["fine_tune"],
    "zoo.pairs": ["Pair"],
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
    from hookedmesa.checkpoints.native import load_basis, save_basis, save_policy
    from hookedmesa.envs.gym_adapter import GymEnvironment, Trajectory
    from hookedmesa.envs.shadow_field import ShadowField
    from hookedmesa.episodes.record import Episodes
    from hookedmesa.episodes.rollout import rollout
    from hookedmesa.errors import InputError
    from hookedmesa.experiments.ablation import ablate
    from hookedmesa.experiments.evaluation import evaluate
    from hookedmesa.experiments.inspection import inspect
    from hookedmesa.experiments.matchings import match
    from hookedmesa.experiments.patching import patch
    from hookedmesa.experiments.probing import probe
    from hookedmesa.experiments.saved_verdict import verdict
    from hookedmesa.experiments.steering import steer
    from hookedmesa.experiments.subspace_patching import subspace
    from hookedmesa.experiments.training import train, train_zoo
    from hookedmesa.experiments.world_changes import world_changes
    from hookedmesa.experiments.zoo_listing import list_zoo
    from hookedmesa.geometry.similarity import linear_cka
    from hookedmesa.geometry.subspace import Basis
    from hookedmesa.geometry.symmetry import relabel
    from hookedmesa.interventions.donors import Constant, Live, Replay, Resample
    from hookedmesa.interventions.edits import Add, Replace, ReplaceSubspace
    from hookedmesa.interventions.intervention import Intervention
    from hookedmesa.policy.cache import ActivationCache
    from hookedmesa.policy.heads import ActionHead
    from hookedmesa.policy.hook_point import HookPoint
    from hookedmesa.policy.hooked_policy import HookedMesaPolicy
    from hookedmesa.reports.page import report
    from hookedmesa.reports.trajectories import plot_trajectories
    from hookedmesa.study.run import run_study
    from hookedmesa.training.planted import fine_tune
    from hookedmesa.zoo.pairs import Pair


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"hookedmesa.{module}"), name)
    raise AttributeError(f"module 'hookedmesa' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
