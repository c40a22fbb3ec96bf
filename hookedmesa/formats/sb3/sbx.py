"""SBX's zips, put as Stable-Baselines3 would have saved the same networks."""

import base64
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from hookedmesa.errors import InputError
from hookedmesa.formats.frameworks.flax import as_tensor, parameters, plain, take_dense
from hookedmesa.formats.inert_pickle import Record, attributes, read_pickle, stand_in
from hookedmesa.formats.layers import State, linear
from hookedmesa.formats.options import activation_class

_PPO, _DQN, _TD3 = "ppo.policies.Actor", "dqn.policies.QNetwork", "td3.policies.Actor"
_SAC = ("common.policies.SquashedGaussianActor", "sac.policies.Actor", "tqc.policies.Actor")
_CROSS_Q = "crossq.policies.Actor"
_LIVE = "Load it with SBX and pass the model itself, which then acts without hook points."


def _activation(saved: Any) -> Any:
    """One of JAX's own as torch's. Any other is left, for the user to name."""
    own = saved
    while isinstance(own, Record) and isinstance(own.state, dict) and "fun" in own.state:
        outer, own = own, own.state["fun"]
    if isinstance(own, type):
        module, _, name = getattr(own, "origin", "").rpartition(".")
    elif own is not saved and own.class_name == "_make_function":
        module, name = own.args[1].get("__name__", ""), outer.state.get("function_name", "")
    else:
        return saved
    if not module.startswith(("jax.", "flax.")):
        return saved
    # JAX's gelu is the approximate one.
    kind = activation_class(name)
    return partial(nn.GELU, "tanh") if kind is nn.GELU else partial(kind)


def _of(path: str, layer: nn.Linear) -> dict[str, Tensor]:
    return dict(layer.state_dict(prefix=f"{path}."))


def _numbered(path: str, layers: Sequence[nn.Linear], first: int = 0, stride: int = 2) -> State:
    """With a place for an activation after each."""
    each = (_of(f"{path}.{first + stride * number}", layer) for number, layer in enumerate(layers))
    return {key: tensor for own in each for key, tensor in own.items()}


def _renormalised(params: dict[str, Any], statistics: State, count: int) -> State:
    found: dict[str, Tensor] = {}
    for number in range(count):
        own = params.pop(name := f"BatchRenorm_{number}") | statistics[name]
        names = {"scale": "scale", "bias": "bias", "ra_mean": "mean", "ra_var": "var"}
        parts = {key: as_tensor(own[source]) for key, source in names.items()}
        parts["steps"] = torch.tensor(0)
        found |= {f"actor.latent_pi.{3 * number}.{key}": part for key, part in parts.items()}
    return found


def _weights(kind: str, actor: State, trained: State, policy: State, binary: bool) -> State:
    params = parameters(plain(trained["params"]))
    layers, state = take_dense(params, "Dense"), dict[str, Any]()
    if binary:
        # SBX has two logits for each bit, and Stable-Baselines3 only their difference.
        layers[-1] = linear(*(each[1::2] - each[::2] for each in layers[-1].parameters()))
    if kind == _PPO:
        state |= _numbered("mlp_extractor.policy_net", layers[:-1])
        state |= _of("action_net", layers[-1])
        critic = parameters(plain(attributes(policy["vf_state"])["params"]))
        *hidden, value = take_dense(critic, "Dense")
        state |= {**_numbered("mlp_extractor.value_net", hidden), **_of("value_net", value)}
        state |= {"log_std": as_tensor(params.pop("log_std"))} if "log_std" in params else {}
    elif kind in (_DQN, _TD3):
        state |= _numbered("q_net.q_net" if kind == _DQN else "actor.mu", layers)
    else:
        *hidden, mean, spread = layers
        state |= _of("actor.mu", mean) | _of("actor.log_std", spread)
        if actor.get("use_batch_norm"):
            state |= _renormalised(params, plain(trained["batch_stats"]), len(hidden) + 1)
            state |= _numbered("actor.latent_pi", hidden, 1, 3)
        else:
            params.pop("BatchRenorm_0", None)
            state |= _numbered("actor.latent_pi", hidden)
    for name in params:
        raise InputError(f"its actor has a part that is not understood ({name}). {_LIVE}")
    return state


def check_observes_numbers(space: spaces.Space[Any]) -> None:
    """SBX neither codes a choice one-hot nor scales a picture, and Stable-Baselines3 does."""
    for part in space.values() if isinstance(space, spaces.Dict) else [space]:
        if not isinstance(part, spaces.Box) or len(part.shape) > 2:
            raise InputError(f"it observes {part}, and only vectors are read from SBX. {_LIVE}")


def as_baselines(written: State) -> tuple[State, State]:
    """The zip's JSON, and the tensors of its policy."""
    saved = read_pickle(base64.b64decode(written["policy"][":serialized:"]))
    policy = attributes(saved)
    if not all(each.origin.startswith("sbx.") for each in (saved, policy.get("vf", saved))):
        raise InputError(f"its policy or critic is a custom class, which is not run. {_LIVE}")
    role = "actor" if "actor" in policy else "qf"
    kind = policy[role].origin.removeprefix("sbx.")
    if kind not in (_PPO, _DQN, _TD3, _CROSS_Q, *_SAC):
        raise InputError(f"its actor ({kind or 'custom'}) is no MLP of SBX's. {_LIVE}")
    actor, trained = attributes(policy[role]), attributes(policy[f"{role}_state"])
    settings = {"activation_fn": _activation(actor["activation_fn"])}
    usual = {"policy_class": stand_in("stable_baselines3.Policy"), "policy_kwargs": settings}
    binary = "MultiBinary" in written["action_space"][":type:"]
    return {**written, **usual}, _weights(kind, actor, trained, policy, binary)
