"""rsl_rl's checkpoints, as legged_gym and Isaac Lab write them: actors, students and critics."""

import math

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from hookedmesa.formats import networks
from hookedmesa.formats.frameworks.checkpoint import Checkpoint
from hookedmesa.formats.layers import (
    Activation,
    StateDict,
    UnknownLayoutError,
    batch_norm,
    ends,
    filled,
    halves,
)
from hookedmesa.formats.networks import Clamp, LogOfDeviation, Residual, ScaleShift, Trunk
from hookedmesa.formats.normalizers import Normalizer
from hookedmesa.formats.options import activation_class
from hookedmesa.formats.side_files import Settings, find_settings
from hookedmesa.policy.branch import Branch
from hookedmesa.policy.distributions import Gaussian
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.hooked_policy import HookedMesaPolicy

EPSILON = 0.01
_USUAL = "rsl_rl's default is elu"
_CLASSES = ("ActorCritic", "StudentTeacher", "MLPModel", "RNNModel")
_SPREADS = ("std", "log_std", "distribution.std_param", "distribution.log_std_param")
_KINDS = {"Gaussian": "identity", "HeteroscedasticGaussian": "mean", "Beta": "beta"}
_CHOICES = (
    "identity if every output is an action, mean if the second half gives deviations, or beta"
)


def wrote(file: Checkpoint) -> bool:
    if file.entry in ("actor_state_dict", "student_state_dict"):
        return file.state.has(r"mlp\.") and (
            "iter" in file.saved or file.state.has(r"(log_)?std$|distribution\.")
        )
    # Many hand-written agents have `actor` and `log_std` too.
    runner = {"iter", "infos"} <= set(file.saved) or "obs_norm_state_dict" in file.saved
    marked = runner or file.state.has(r"std$|memory_[as]\.rnn\.|\w+_obs_normalizer\._mean$")
    return marked and file.state.has(r"(actor|student)\.0\.weight")


def _as_version_4(state: StateDict, role: str) -> StateDict:
    """One role's part of an older state dict, under the names that later versions give it."""
    names = {f"{role}.": "mlp.", f"memory_{role[0]}.": "rnn."}
    names[f"{role}_obs_normalizer."] = "obs_normalizer."
    return StateDict({new + k: v for old, new in names.items() for k, v in state.take(old).items()})


def _statistics(state: StateDict) -> Normalizer | None:
    # Without normalisation it has an Identity there.
    state.account_for("obs_normalizer")
    if not (own := state.take("obs_normalizer.")):
        return None
    return Normalizer.own(own["_mean"].flatten(), own["_std"].double().flatten() + EPSILON)


def _residual_mlp(state: StateDict) -> list[nn.Module]:
    layers = [batch_norm(state.take("mlp.input_norm.")), state.linear("mlp.input_layer")]
    while block := state.take(f"mlp.blocks.{len(layers) - 2}."):
        steps = [
            (block.linear(f"linear{n}"), batch_norm(block.take(f"norm{n}.")), nn.ReLU())
            for n in (1, 2)
        ]
        layers.append(Residual(*steps[0], *steps[1]))
        state |= block.tensors()
    norm = state.take("mlp.output_norm.")
    layers.append(filled(nn.RMSNorm(len(norm["weight"]), 1e-6, device="meta"), norm))
    return [*layers, state.linear("mlp.output_layer")]


def _network(state: StateDict, activation: Activation) -> tuple[Trunk, nn.Module]:
    residual = "mlp.input_layer.weight" in state
    *hidden, last = _residual_mlp(state) if residual else state.layers("mlp.", activation)
    return Trunk((), state.recurrent("rnn.rnn."), hidden), last


def _inputs(trunk: Trunk, last: nn.Module) -> int:
    return trunk.rnn.input_size if trunk.rnn else ends([*trunk.after, last])[0]


def _critic(
    state: StateDict, activation: Activation, inputs: int, actors: Normalizer
) -> Branch | None:
    """None if it reads other observations than the actor, as a privileged critic does."""
    own = _statistics(state) or Normalizer()
    if "mlp.0.weight" not in state:
        return None
    trunk, last = _network(state, activation)
    if state or _inputs(trunk, last) != inputs or ends([last])[1] != 1:
        return None
    mean, its_mean = (np.full(inputs, each.mean_or_0) for each in (actors, own))
    std, its_std = (np.full(inputs, each.std_or_1) for each in (actors, own))
    if np.allclose(mean, its_mean) and np.allclose(std, its_std):
        return trunk.critic(last)
    if own.mean is not None and actors.mean is not None:
        return None
    renormalise = ScaleShift(torch.tensor(std / its_std), torch.tensor((mean - its_mean) / its_std))
    return Trunk([renormalise], trunk.rnn, trunk.after).critic(last)


class BetaMean(nn.Module):
    """A Beta distribution's mean, as the number whose tanh is that mean on -1 to 1."""

    def forward(self, x: Float[Tensor, "row output"]) -> Float[Tensor, "row action"]:
        alpha, beta = (nn.functional.softplus(x) + 1).chunk(2, dim=1)
        return (alpha / beta).log() / 2


def _own_name(settings: Settings, usual: str) -> str:
    """A class of rsl_rl's own loses the name of its module, and any other class keeps it."""
    name = settings.text("class_name") or usual
    return name.replace(":", ".").rpartition(".")[2] if name.startswith("rsl_rl") else name


def _output_kind(settings: Settings) -> str | None:
    """What the last layer gives, for a file that has no deviation of its own."""
    if named := _own_name(settings["distribution_cfg"], ""):
        return _KINDS.get(named.removesuffix("Distribution"))
    if settings.flag("state_dependent_std"):
        return "mean"
    return "identity" if {"stochastic", "distribution_cfg"} & set(settings.values) else None


def _drawing(
    file: Checkpoint, settings: Settings, trunk: Trunk, last: nn.Module
) -> tuple[list[nn.Module], ActionHead, Gaussian | None]:
    state, drawn = file.state, settings["distribution_cfg"]
    squashed = "distribution.range_scale" in state
    usual = (math.exp(-5), math.exp(2)) if squashed else (1e-6, 1e6)
    low, high = (math.log(max(float(end), 1e-6)) for end in drawn.get("std_range") or usual)
    for name in set(_SPREADS) & set(state):
        log_std = state.pop(name) if "log" in name else state.pop(name).abs().log()
        return [last], ActionHead(), Gaussian(log_std.clamp(low, high))
    # An Unflatten follows a last layer that gives two numbers for each action.
    if squashed or (_output_kind(settings) or file.options.head) != "identity":
        state.account_for(file.ending)
    if squashed:
        scale, centre = (state.pop(f"distribution.range_{name}") for name in ("scale", "offset"))
        head = file.recorded_head(ActionHead("tanh", centre - scale, centre + scale))
        mean, spread = halves(last)
        return [mean], head, trunk.noise(spread, *networks.squashed_between(low, high))
    kind = _output_kind(settings) or file.head_name(_CHOICES, list(_KINDS.values()))
    if kind == "identity":
        return [last], ActionHead(), None
    mean, spread = halves(last)
    if kind == "beta":
        bounds = drawn.get("action_range") or ((-1, 1) if drawn else (None, None))
        return [last, BetaMean()], ActionHead("tanh", *bounds), None
    form = drawn.text("std_type") or settings.text("noise_std_type") or (settings.path and "scalar")
    layers = [spread, *([] if form == "log" else [LogOfDeviation()]), Clamp(low, high)]
    return [mean], ActionHead(), trunk.noise(*layers) if form else None


def _own_head(file: Checkpoint, settings: Settings, head: ActionHead, asked: bool) -> ActionHead:
    """The user may name another where there is no config, or it names a class of their own."""
    name, drawn = _own_name(settings, _CLASSES[0]), _own_name(settings["distribution_cfg"], "")
    own_class = name.removesuffix("Recurrent") not in _CLASSES
    unusual = own_class or (drawn and _output_kind(settings) is None and head.kind != "tanh")
    if unusual:
        file.confirm_usual(*(("class", name) if own_class else ("distribution", drawn)))
    if asked:
        return head
    if head.kind == "identity" and (unusual or settings.path is None):
        return file.head_or("identity")
    return file.recorded_head(head)


def _clipped(head: ActionHead, settings: Settings) -> ActionHead:
    """As Isaac Lab's wrapper clips actions."""
    limit = settings.number("clip_actions", math.inf)
    if head.kind != "tanh":
        return head if limit == math.inf else ActionHead("clip", -limit, limit)
    if max(-head.low.min(), head.high.max()) > limit:
        raise settings.not_understood("clip_actions")
    return head


def read(file: Checkpoint) -> HookedMesaPolicy:
    file.state.account_for("distribution")
    is_student = file.state.has(r"student\.") or file.entry == "student_state_dict"
    role = "student" if is_student else "actor"
    critic = file.take_entry("critic_state_dict") if file.state.has(r"mlp\.") else StateDict()
    if not file.state.has(r"mlp\."):
        critic = _as_version_4(file.state, "critic")
        file.state |= _as_version_4(file.state, role)
        file.state.drop(r"teacher(_obs_normalizer)?\.|memory_t\.")
    # Version 2 keeps its statistics apart. A critic without observations of its own shares them.
    shared = {f"obs_normalizer.{k}": v for k, v in file.take_entry("obs_norm_state_dict").items()}
    file.state |= shared
    critic |= shared
    for name in ("critic_obs_norm_state_dict", "privileged_obs_norm_state_dict"):
        if (apart := file.take_entry(name)) and apart["_mean"].any():
            critic |= {f"obs_normalizer.{key}": value for key, value in apart.items()}

    run = find_settings(file.path, ["agent.yaml"], levels=1)
    file.uses(run)
    # The top level's class_name is the runner's.
    settings = run | Settings({"class_name": None}) | run["policy"] | run[role]
    residual = file.state.has(r"mlp\.input_layer\.")
    if settings["network_cfg"] and not residual:
        raise UnknownLayoutError(f"{run.path} gives it a network of its own (network_cfg).")
    if not residual:
        file.choose_activation(settings.text("activation"), _USUAL)
    trunk, last = _network(file.state, file.activation)
    file.ending = f"mlp.{len(trunk.after) + 1}"
    for name in () if residual else (f"{role}_hidden_dims", "hidden_dims"):
        settings.check_widths(name, trunk.after)
    switches = ("empirical_normalization", f"{role}_obs_normalization", "obs_normalization")
    # Where a later switch is set, the old one no longer counts.
    switch = next((s for s in reversed(switches) if settings.get(s) not in (None, {})), None)
    evidence = f"{run.path} turns normalisation on" if switch and settings.flag(switch) else None
    statistics = file.normalizer(_statistics(file.state), evidence)

    asked = not file.state.has(r"(log_)?std$|distribution\.") and _output_kind(settings) is None
    output, head, noise = _drawing(file, settings, trunk, last)
    head = _clipped(_own_head(file, settings, head, asked), settings)
    groups = run["obs_groups"]
    own_groups = groups.get("critic") not in (None, groups.get("actor") or groups.get("policy"))
    named, value = run["critic"].text("activation"), None
    if not own_groups and (named or not residual):
        activation = activation_class(named) if named else file.activation
        value = _critic(critic, activation, _inputs(trunk, last), statistics)
    return file.policy(trunk, output, head, statistics, value, noise)
