"""skrl's agents, with the config from which its Runner or Isaac Lab built the models."""

import re

from torch import nn

from hookedmesa.errors import reading
from hookedmesa.formats.archives import load_tensors
from hookedmesa.formats.frameworks.checkpoint import Checkpoint, Distribution
from hookedmesa.formats.frameworks.state_dicts import chain_of
from hookedmesa.formats.layers import StateDict, UnknownLayoutError, ends, is_network
from hookedmesa.formats.networks import ScaleShift, Trunk
from hookedmesa.formats.normalizers import Normalizer
from hookedmesa.formats.options import activation_class, head_named
from hookedmesa.formats.side_files import Settings, find_settings
from hookedmesa.policy.branch import Branch
from hookedmesa.policy.distributions import Gaussian
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.hooked_policy import HookedMesaPolicy

# From version 2, the second is for what only the critic sees.
_SCALERS = ("observation_preprocessor", "state_preprocessor")
# For any other name, skrl builds no activation and says nothing.
_ACTIVATIONS = r"(?i)s?elu|(leaky_)?relu|sigmoid|soft(max|plus|sign)|tanh"
_OUTPUT = r"(?:(?P<scale>[\d.]+)\*)?(?:(?P<function>\w+)\(ACTIONS\)|ACTIONS)"


def wrote(file: Checkpoint) -> bool:
    if file.state.has(r"log_std_parameter$|\w+_container\."):
        return True
    others = ("value_preprocessor", *_SCALERS, "target_q_network")
    return file.entry in ("policy", "q_network") and any(name in file.saved for name in others)


def _add_separate_files(file: Checkpoint) -> None:
    """With store_separately, each scaler has a file like the policy's."""
    role = next((name for name in ("policy", "q_network") if name in file.path.name), None)
    for name in () if file.entry or role is None else (*_SCALERS, "value_preprocessor"):
        path = file.path.with_name(file.path.name.replace(str(role), name))
        if path.is_file():
            with reading(path, "one of skrl's scalers"):
                file.saved[name] = load_tensors(path.read_bytes())


def _scaler(file: Checkpoint, name: str, agent: Settings) -> Normalizer | None:
    if not (state := file.take_entry(name)):
        return None
    if set(state) != {"running_mean", "running_variance", "current_count"}:
        raise UnknownLayoutError(f"its {name} is not a RunningStandardScaler.")
    # The Runner takes an old config's state_preprocessor for the observations'.
    older = agent["state_preprocessor_kwargs"] if name in _SCALERS else Settings()
    arguments = agent[f"{name}_kwargs"] or older
    std = state["running_variance"].double().sqrt() + arguments.number("epsilon", 1e-8)
    return Normalizer.own(state["running_mean"], std, arguments.number("clip_threshold", 5))


def _containers(model: Settings) -> list[Settings]:
    return [Settings(each, model.path) for each in model.get("network") or ()]


def _recorded_activation(model: Settings, reads: str | None) -> str | None:
    """It also checks that the config builds a plain chain from the input `reads`."""
    names = set[str]()
    for container in _containers(model):
        if container.text("input") != reads:
            raise UnknownLayoutError(str(container.not_understood("input")))
        reads = container.text("name")
        listed = container.get("activations") or ["none"]
        names |= {listed} if isinstance(listed, str) else set(listed)
    names |= set(model.get("hidden_activation") or ())
    if len(names) > 1:
        raise UnknownLayoutError(f"{model.path} gives its layers different activations.")
    known = [name if re.fullmatch(_ACTIVATIONS, str(name)) else "none" for name in names]
    return known[0] if known else None


def _after_output(model: Settings) -> list[nn.Module]:
    """What a config does to the last layer's output, as in `2 * tanh(ACTIONS)`."""
    found = re.fullmatch(_OUTPUT, (model.text("output") or "ACTIONS").replace(" ", ""))
    if found is None:
        raise UnknownLayoutError(str(model.not_understood("output")))
    function = found["function"] or model.text("output_activation")
    scale = float(found["scale"] or model.number("output_scale", 1))
    layers: list[nn.Module] = []
    if function:
        layers.append(nn.Softmax(dim=1) if function == "softmax" else activation_class(function)())
    return layers if scale == 1 else [*layers, ScaleShift(scale)]


def _choosing(
    file: Checkpoint, model: Settings, multiple: bool
) -> tuple[list[nn.Module], ActionHead, Distribution]:
    sizes = "argmax with the size of each action, such as argmax:3,2"
    head = head_named(file.head_name(sizes, ["argmax"])) if multiple else file.argmax()
    after = _after_output(model)
    to_logits = [layer for layer in after if not isinstance(layer, nn.Softmax)]
    # Where skrl takes probabilities for logits, or the reverse, its draws are not a softmax's.
    is_usual = (to_logits == after) == model.flag("unnormalized_log_prob", True)
    return to_logits, head, "default" if is_usual else None


def _acting(
    file: Checkpoint, model: Settings, role: str
) -> tuple[list[nn.Module], ActionHead, Distribution]:
    """What follows the last layer, the head and the noise."""
    log_std, kind = file.state.pop("log_std_parameter", None), (model.text("class") or "").lower()
    if role == "q_network":
        return [], file.argmax(), None
    if "categorical" in kind:
        return _choosing(file, model, kind.startswith("multi"))
    # A Gaussian's clip_actions applies to its samples, and leaves its mean alone.
    clips_mean = model.flag("clip_actions" if log_std is None else "clip_mean_actions")
    recorded = head_named("clip" if clips_mean else "identity")
    after, head = _after_output(model), file.recorded_head(recorded) if model else file.any_head()
    if log_std is None or clips_mean or model.flag("clip_actions") or head.kind == "tanh":
        return after, head, "default"
    if model.flag("clip_log_std", True):
        log_std = log_std.clamp(model.number("min_log_std", -20), model.number("max_log_std", 2))
    # The multivariate model hands its deviations to torch squared, as a Cholesky factor.
    return after, head, None if "multivariate" in kind else Gaussian(log_std)


def _separate_critic(file: Checkpoint, model: Settings, reads: str, inputs: int) -> Branch | None:
    """None where it cannot be rebuilt with certainty, which leaves the actor as good as ever."""
    if not is_network(file.saved.get("value")):
        return None
    state = StateDict({k.replace("value", "out"): v for k, v in file.take_entry("value").items()})
    try:
        named = _recorded_activation(model, reads)
        layers, *_ = chain_of(file, state, activation_class(named) if named else file.activation)
    except UnknownLayoutError:
        return None
    return Trunk().critic(*layers) if ends(layers) == (inputs, 1) and not state else None


def read(file: Checkpoint) -> HookedMesaPolicy:
    _add_separate_files(file)
    config = find_settings(file.path, ["agent.yaml"])
    config = config if config["models"] else Settings()
    file.uses(config)
    role = "q_network" if "q_network" in (file.entry or file.path.name) else "policy"
    model, agent = config["models"][role], config["agent"]
    # Before version 2, STATES is another word for the observations.
    is_old = _SCALERS[0] not in file.saved | agent.values
    says_states = any(each.text("input") == "STATES" for each in _containers(model))
    reads = "STATES" if is_old and says_states else "OBSERVATIONS"
    activation = file.choose_activation(_recorded_activation(model, reads))
    after, head, noise = _acting(file, model, role)
    if activation is nn.Identity and model and file.state.without_weights(r"\w+_container\.\d+"):
        raise UnknownLayoutError(f"it has activations that {model.path} does not name.")
    layers, critic, file.ending = chain_of(file, file.state, activation)
    trunk, inputs = Trunk(layers[:-1]), ends(layers)[0]
    if "output_activation" in model.values:
        file.state.account_for(file.ending)
    if len(containers := _containers(model)) == 1:
        containers[0].check_widths("layers", trunk.layers)
    own, states = (_scaler(file, name, agent) for name in _SCALERS)
    if is_old and states is not None and states.mean_or_0.size == inputs:
        own, states = states, None
    promised = any(agent.get(name) for name in _SCALERS) and not (own or states)
    # A policy that was stored apart from its agent may have lost its scaler.
    evidence = "its scaler is not in the file" if promised or not (config or file.entry) else None
    statistics = file.normalizer(own, evidence)
    if critic is None and states is None:
        critic = _separate_critic(file, config["models"]["value"], reads, inputs)
    if config["models"]["value"].text("output") not in (None, "ONE"):
        critic = None
    values = _scaler(file, "value_preprocessor", agent) or Normalizer()
    if critic is not None:
        critic = Branch(nn.Sequential(*critic.net.children(), *values.undoing()), critic.reads)
    return file.policy(trunk, [layers[-1], *after], head, statistics, critic, noise)
