"""The state dicts of Tianshou's policies and algorithms."""

import re

import torch
from jaxtyping import Float
from torch import Tensor, nn

from hookedmesa.errors import InputError, option
from hookedmesa.formats.frameworks.checkpoint import Checkpoint
from hookedmesa.formats.inert_pickle import Record
from hookedmesa.formats.layers import State, StateDict, UnknownLayoutError, ends, under
from hookedmesa.formats.networks import Clamp, ExpectedValue, Layers, ScaleShift, Trunk
from hookedmesa.formats.normalizers import Normalizer, of_running_mean_std, read_normalizer
from hookedmesa.policy.branch import Branch
from hookedmesa.policy.distributions import Gaussian
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.hooked_policy import HookedMesaPolicy

_USUAL = "Tianshou's default is relu, and its on-policy examples have tanh"
_TRUNK = "preprocess.model.model."
_SOFTMAX = (
    "Its probabilities are its last layer's softmax. If softmax_output=True fed a dist_fn that "
    "takes logits, Tianshou drew from flatter ones."
)


class Dueling(nn.Module):
    def __init__(self, advantage: Layers, value: Layers) -> None:
        super().__init__()
        self.advantage, self.value = nn.Sequential(*advantage), nn.Sequential(*value)
        self.atoms = ends(value)[1]

    def forward(self, x: Float[Tensor, "row feature"]) -> Float[Tensor, "row output"]:
        each: Tensor = self.advantage(x).unflatten(1, (-1, self.atoms))
        value: Tensor = self.value(x)
        return (each - each.mean(dim=1, keepdim=True) + value.unsqueeze(1)).flatten(1)


def wrote(file: Checkpoint) -> bool:
    nets = r"((actor|model)\.)?(preprocess\.)?model\.model\.\d|model\.nn\.weight_hh"
    return file.state.has(rf"(policy\.)?({nets})")


def _statistics(file: Checkpoint) -> Normalizer | None:
    """The MuJoCo examples save their environment's RunningMeanStd, in the file or beside it."""
    saved, beside = file.saved.get("obs_rms"), file.path.with_name("env_obs_rms.pkl")
    if isinstance(saved, Record) and saved.origin.startswith("tianshou."):
        found = of_running_mean_std(saved)
        return Normalizer.own(found.mean_or_0, found.std_or_1, found.clip)
    if saved is None and file.options.normalizer is None and beside.is_file():
        return read_normalizer(beside)
    return None


def _last_layers(state: StateDict, name: str) -> list[nn.Module]:
    """An actor's or a critic's own MLP takes no activation argument, and always has ReLU."""
    return state.layers(f"{name}.model.", nn.ReLU)


def _q_network(file: Checkpoint) -> tuple[Trunk, list[nn.Module]]:
    state = file.state
    if rnn := state.recurrent("nn."):
        return Trunk([state.linear("fc1")], rnn), [state.linear("fc2")]
    if not state.has(r"Q\."):
        *hidden, last = state.layers("model.model.", file.activation)
        return Trunk(hidden), [last]
    streams = [_last_layers(state, name) for name in "QV"]
    if file.activation is not nn.ReLU and max(map(len, streams)) > 1:
        raise UnknownLayoutError("its dueling streams have activations of their own.")
    return Trunk(file.hidden_layers("model.model.")), [Dueling(*streams)]


def _unrecorded_quantiles(file: Checkpoint, last: nn.Module) -> list[nn.Module]:
    """From version 2, QR-DQN's policy saved by itself looks like a DQN with more actions."""
    outputs = ends(last.advantage if isinstance(last, Dueling) else [last])[1]
    choices = f"argmax if it has {outputs} actions, or quantiles:N for N quantiles of each action"
    kind, _, count = file.head_name(choices, ["argmax", "quantiles"]).partition(":")
    if kind == "argmax" and not count:
        return []
    if kind == "argmax" or not re.fullmatch(r"[1-9]\d{0,6}", count) or outputs % int(count):
        raise InputError(f"The head {kind}:{count} does not fit its {outputs} outputs.")
    return [ExpectedValue(torch.zeros(int(count)), of_quantiles=True)]


def _continuous(
    file: Checkpoint, trunk: Trunk, squashes: bool | None
) -> tuple[list[nn.Module], ActionHead, Gaussian | None]:
    """`squashes` is for SAC and REDQ, which apply tanh to each draw. None if nothing shows."""
    state, noise = file.state, None
    output = _last_layers(state, "mu") or _last_layers(state, "last")
    if "sigma_param" in state:
        noise = Gaussian(state.pop("sigma_param"))
    elif spread := _last_layers(state, "sigma"):
        noise = trunk.noise(*spread, Clamp(-20, 2))
    bounds = f"{option('action_bounds', 'LOW,HIGH')} unless they are rescaled to the environment's"
    if squashes:
        choices = "tanh for an unbounded actor, or else tanh:M for its max_action M"
    else:
        choices = (
            "clip for an unbounded actor, tanh for a bounded one, tanh:M if its max_action is M, "
            "identity if nothing bounds its actions"
        )
    known = ["tanh"] if squashes else ["clip", "tanh", "identity"]
    name = file.head_name(f"{choices}; with {bounds}", known)
    if not (found := re.fullmatch(r"(\w+)(?:(?<=tanh):(\d+(?:\.\d+)?)(?:,(tanh|clip))?)?", name)):
        raise InputError(f"The head {name} is not understood. Write it as tanh:2.")
    kind, largest, then = found.groups()
    unclear = squashes is None and kind == "tanh" and not then
    if unclear and largest:
        sac, other = (option("head", f"{name},{last}") for last in ("tanh", "clip"))
        file.needs(f"{sac} if it is SAC's, which applies a second tanh, or else {other}")
    # A bounded actor's noise comes after its own tanh.
    if largest or (kind == "tanh" and noise is not None and not squashes):
        output += [nn.Tanh(), ScaleShift(float(largest or 1))]
        kind = then or ("tanh" if squashes else "clip")
    head = ActionHead(kind, unit_clip=kind == "clip", env_bounds=kind == "tanh")
    return output, head, None if unclear else noise


def _critic(file: Checkpoint, state: StateDict, actor: State, trunk: Trunk) -> Branch | None:
    """A value function. A Q-function reads the action too, and is left out."""
    own, last = under(state, _TRUNK), _last_layers(state, "last")
    layers = file.hidden_layers(_TRUNK, state)
    inputs, features = ends(layers)
    if state or inputs != ends(trunk.layers)[0] or ends(last) != (features, 1):
        return None
    tensors = [key for key in own if isinstance(own[key], Tensor)]
    shared = set(own) == set(actor) and all(torch.equal(own[key], actor[key]) for key in tensors)
    return trunk.shared_by(*last) if shared else Trunk(layers).critic(*last)


def read(file: Checkpoint) -> HookedMesaPolicy:
    state = file.state
    state |= state.take("policy.")
    # Outside training, a NoisyLinear is a Linear with its mean weights.
    for key in [key for key in state if key.endswith((".mu_W", ".mu_bias"))]:
        state[key.replace(".mu_W", ".weight").replace(".mu_bias", ".bias")] = state.pop(key)
    state.drop(r".*\.(sigma_W|sigma_bias|eps_p|eps_q)$")
    squashes = state.has(r"critic\d?_old\.") and state.has(r"actor\.sigma")
    has_target_q, has_critic = state.has(r"model_old\."), state.has("critic")
    if file.options.head != "argmax" and state.has(r"model_old\.|support$|tau_hat$"):
        file.options.refuse("head")
    has_target_actor = state.has(r"actor_old\.")
    critic = state.take("critic.")
    has_second_critic = state.has(r"critic2\.")
    state.drop(r"_actor_critic\.|critic\d\.|\w+_old\.|_?(log_)?alpha")
    is_q_network = state.has(r"model\.(model\.model|nn)\.")
    state |= state.take("model." if is_q_network else "actor.")
    if not state.has(r"nn\."):
        file.choose_activation(usual=_USUAL)
    statistics = file.normalizer(_statistics(file))

    if not state.has(re.escape(_TRUNK)):
        trunk, output = _q_network(file)
        if "support" in state:
            output.append(ExpectedValue(state.pop("support")))
        elif "tau_hat" in state:
            output.append(ExpectedValue(state.pop("tau_hat"), of_quantiles=True))
        elif is_q_network and not has_target_q:
            output += _unrecorded_quantiles(file, output[-1])
        head = ActionHead("argmax") if is_q_network else file.any_head()
        return file.policy(trunk, output, head, statistics, distribution=None)

    weights = under(state, _TRUNK)
    trunk = Trunk(file.hidden_layers(_TRUNK))
    value = None if squashes else _critic(file, critic, weights, trunk)
    # `last` gives logits or a deterministic action. Only the latter trains with a target actor.
    may_choose = state.has(r"last\.") and not has_target_actor
    discrete = may_choose and (value is not None or has_second_critic)
    if may_choose and not discrete and file.options.head is None:
        file.needs(f"{option('head', 'argmax')} if its actions are discrete")
    if discrete or (state.has(r"last\.") and file.options.head == "argmax"):
        file.notes.append(_SOFTMAX)
        return file.policy(trunk, _last_layers(state, "last"), file.argmax(), statistics, value)
    # Without its critics, nothing shows whether this is SAC, whose tanh follows the noise.
    is_shown = has_critic or not state.has("sigma")
    output, head, noise = _continuous(file, trunk, squashes if is_shown else None)
    return file.policy(trunk, output, head, statistics, value, noise)
