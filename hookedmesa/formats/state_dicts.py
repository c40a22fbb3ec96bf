"""Bare weights: rsl_rl checkpoints, CleanRL models, and the state dict of a Sequential."""

import re
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor, nn

from hookedmesa.errors import InputError, reading
from hookedmesa.formats.layers import (
    State,
    named_linear,
    numbered_layers,
    refuse_non_mlp,
    under,
)
from hookedmesa.formats.normalizers import Normalizer, given_normalizer
from hookedmesa.formats.options import LoadOptions, missing_normalizer
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.info import PolicyInfo

RSL_RL_EPSILON = 0.01
_RSL_RL_PARTS = r"(actor|critic|mlp|distribution|\w*obs_normalizer)\.|(log_)?std$"


def _policy(
    modules: list[nn.Module],
    head: ActionHead,
    normalizer: Normalizer | None,
    kind: str,
    *notes: str,
) -> HookedMesaPolicy:
    normalizer = normalizer or Normalizer()
    info = PolicyInfo(format=kind, notes=(*normalizer.notes, *notes))
    return HookedMesaPolicy(nn.Sequential(*modules), head=head, info=info, **normalizer.arguments())


def _refuse_unknown_parts(state: State, known: str) -> None:
    for key in state:
        if not re.match(known, key):
            raise InputError(f"it has a part that is not understood ({key}), and may act on it.")


def _agent_settings(checkpoint: Path) -> dict[str, Any]:
    """Isaac Lab's agent.yaml as text, with the actor's section laid over the top level."""
    for path in (checkpoint.with_name("agent.yaml"), checkpoint.parent / "params" / "agent.yaml"):
        if path.is_file():
            with reading(path, "Isaac Lab's agent.yaml"):
                # BaseLoader builds only strings, lists and dicts, whatever tags the file has.
                settings = yaml.load(path.read_bytes(), yaml.BaseLoader)
                sections = [settings.get(name) for name in ("policy", "actor")]
                for section in sections:
                    settings |= section if isinstance(section, dict) else {}
                return dict(settings, path=path)
    return {}


def from_rsl_rl(saved: State, path: Path, options: LoadOptions) -> HookedMesaPolicy:
    options.refuse("head")
    version_4 = "actor_state_dict" in saved
    state = saved["actor_state_dict" if version_4 else "model_state_dict"]
    refuse_non_mlp(state)
    _refuse_unknown_parts(state, _RSL_RL_PARTS)
    if not any(key.endswith(("std", "std_param")) and "normalizer" not in key for key in state):
        raise InputError("it has no action deviation, so its last layer may not be the action.")
    settings = _agent_settings(path)
    activation = options.choose_activation(settings.get("activation"), "; rsl_rl's default is elu")
    notes = [f"The activation is from {settings['path']}."] if "activation" in settings else []

    statistics = (
        saved.get("obs_norm_state_dict")
        or under(state, "actor_obs_normalizer.")
        or under(state, "obs_normalizer.")
    )
    normalizer = given_normalizer(options)
    switches = ("empirical_normalization", "actor_obs_normalization", "obs_normalization")
    if statistics:
        options.refuse("normalizer")
        mean, std = statistics["_mean"].numpy(), statistics["_std"].numpy() + RSL_RL_EPSILON
        normalizer = Normalizer(
            "Observations are normalised with the checkpoint's statistics.", mean, std
        )
    elif normalizer is None and any(str(settings.get(s)).lower() == "true" for s in switches):
        raise missing_normalizer("its agent.yaml turns normalisation on")
    limit = settings.get("clip_actions", "null")
    head = ActionHead() if limit == "null" else ActionHead("clip", -float(limit), float(limit))
    modules = numbered_layers(under(state, "mlp." if version_4 else "actor."), activation)
    return _policy(modules, head, normalizer, "rsl_rl", *notes)


def _from_cleanrl_off_policy(state: State, options: LoadOptions) -> HookedMesaPolicy:
    """The actor of CleanRL's DDPG, TD3 and SAC."""
    options.refuse("head")
    _refuse_unknown_parts(state, r"fc(1|2|_mu|_mean|_logstd)\.|action_(scale|bias)$")
    activation = options.choose_activation(None, "; CleanRL's default here is relu")
    first, second = named_linear(state, "fc1"), named_linear(state, "fc2")
    last = named_linear(state, "fc_mu" if "fc_mu.weight" in state else "fc_mean")
    scale, centre = state["action_scale"], state["action_bias"]
    head = ActionHead("tanh", (centre - scale).tolist(), (centre + scale).tolist())
    modules = [first, activation(), second, activation(), last]
    return _policy(modules, head, given_normalizer(options), "CleanRL")


def from_state_dict(state: State, path: Path, options: LoadOptions) -> HookedMesaPolicy:
    if not state or not all(isinstance(value, Tensor) for value in state.values()):
        keys = ", ".join(map(str, list(state)[:6]))
        raise InputError(f"it is a torch file, but not a policy in a known layout (keys: {keys}).")
    refuse_non_mlp(state)
    if "action_scale" in state and "fc1.weight" in state:
        return _from_cleanrl_off_policy(state, options)
    if "actor.0.weight" in state and {"std", "log_std"} & set(state):
        return from_rsl_rl({"model_state_dict": state}, path, options)

    normalizer, kind, usual, notes = given_normalizer(options), "CleanRL", "tanh", []
    if "actor_mean.0.weight" in state:
        _refuse_unknown_parts(state, r"actor_mean\.|critic\.|actor_logstd$")
        if normalizer is None:
            raise missing_normalizer("CleanRL's continuous PPO trains on normalised observations")
        prefix, head = "actor_mean.", "identity"
        notes = ["Its actions are not clipped: CleanRL leaves that to the ClipAction wrapper."]
    elif "actor.0.weight" in state and "critic.0.weight" in state:
        _refuse_unknown_parts(state, r"actor\.|critic\.")
        prefix, head = "actor.", "argmax"
    elif "network.0.weight" in state:
        # C51 keeps `atoms`, and a PPO with a shared trunk keeps `actor`; neither is a Q-network.
        _refuse_unknown_parts(state, r"network\.")
        prefix, head, usual = "network.", "argmax", "relu"
    elif "actor.net.0.weight" in state or "net.0.weight" in state:
        prefix = "net." if "net.0.weight" in state else "actor.net."
        _refuse_unknown_parts(state, rf"{re.escape(prefix)}|critic\.|log_std$")
        if options.head is None:
            raise InputError(
                "these are the weights of a module that wraps a Sequential, and they do not say "
                "what it does with the output. Pass --head (a Mesa policy has tanh), and "
                "--normalizer if it has one."
            )
        head, kind, usual = options.head, "state dict", ""
    else:
        prefix, head, kind, usual = "", "identity", "state dict", ""
        if options.head is None:
            notes = ["The last Linear's output is the action; --head adds tanh, clip or argmax."]
    activation = options.choose_activation(None, usual and f"; CleanRL's default here is {usual}")
    modules = numbered_layers(under(state, prefix), activation)
    return _policy(modules, ActionHead(options.head or head), normalizer, kind, *notes)
