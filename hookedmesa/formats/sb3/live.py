"""A model in memory, whose modules are used as they are."""

from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

from gymnasium import Space, spaces
from torch import Tensor, nn

from hookedmesa.errors import InputError, option
from hookedmesa.formats.layers import State, filled
from hookedmesa.formats.networks import ByKey
from hookedmesa.formats.options import LoadOptions, activation_class
from hookedmesa.formats.sb3.networks import Model, Modules, assemble, networks_of
from hookedmesa.formats.sb3.vec_normalize import of_live_model
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.layers import ACTIVATIONS, has_torch_hooks, is_chain
from hookedmesa.policy.trees import Tree

FRAMEWORK_MODULES = ("stable_baselines3.", "sb3_contrib.")
# Those methods of a policy that build it or train it, and take no part in choosing an action.
HARMLESS_METHODS = {"__init__", "_get_constructor_parameters", "init_weights", "evaluate_actions"}
# What these build is taken from the model itself.
_BUILDERS = ("_build", "make_")
_SIDES = {"mlp_extractor.policy_net": "forward_actor", "mlp_extractor.value_net": "forward_critic"}


def is_live_model(source: object) -> bool:
    return any(base.__name__ == "BaseAlgorithm" for base in type(source).__mro__)


def is_torch_model(source: object) -> bool:
    """An SBX model is one of Stable-Baselines3's too, but its networks are JAX's."""
    packages = {base.__module__.partition(".")[0] for base in type(source).__mro__}
    return is_live_model(source) and "sbx" not in packages


def _is_frameworks(kind: type) -> bool:
    return kind.__module__.startswith(FRAMEWORK_MODULES)


def _overridden(instance: object) -> Iterator[str]:
    """The framework's methods that a subclass, or the instance itself, replaces."""
    bases = type(instance).__mro__
    theirs = {name for base in bases if _is_frameworks(base) for name in vars(base)}
    own = [vars(b) for b in bases if not _is_frameworks(b) and not issubclass(nn.Module, b)]
    for members in (vars(instance), *own):
        for name, member in members.items():
            is_code = callable(member) or isinstance(member, property | classmethod)
            harmless = name in HARMLESS_METHODS or name.startswith((*_BUILDERS, "__"))
            if name in theirs and is_code and not harmless and not isinstance(member, type):
                yield f"{type(instance).__name__}.{name}"


def _is_untouched(module: nn.Module, name: str) -> bool:
    exact = _is_frameworks(type(module)) and type(module).__name__ == name
    return exact and not has_torch_hooks(module) and not any(_overridden(module))


def _refuse_overrides(changes: list[str]) -> None:
    if changes:
        raise InputError(
            f"The model has its own {', '.join(changes)}, so its layers alone may not give its "
            "actions. Write an nn.Module from observations to logits or means that calls it, and "
            "wrap that in HookedMesaPolicy."
        )


def _check_policy(policy: nn.Module) -> None:
    parts = [getattr(policy, name, None) for name in ("actor", "critic", "q_net", "quantile_net")]
    owners = [policy, *(part for part in parts if part is not None and type(part) is not nn.Linear)]
    distributions = [owner.action_dist for owner in owners if hasattr(owner, "action_dist")]
    changes: list[str] = []
    for part in (*owners, *distributions):
        changes += _overridden(part)
        # A distribution that extends only the abstract one overrides its methods, and is caught.
        if not any(map(_is_frameworks, type(part).__mro__)):
            changes.append(type(part).__name__)
    for own in distributions:
        # The head follows `squash_output`, and `predict` the distribution.
        squashes = any(base.__name__.startswith("Squashed") for base in type(own).__mro__)
        if (squashes or getattr(own, "bijector", None) is not None) != policy.squash_output:
            changes.append(type(own).__name__)
    changes += [f"hook on {type(owner).__name__}" for owner in owners if has_torch_hooks(owner)]
    _refuse_overrides(changes)


def from_renorm(renorm: State, eps: float) -> nn.BatchNorm1d:
    """Outside training, CrossQ's BatchRenorm is a plain BatchNorm."""
    names = {"scale": "weight", "ra_mean": "running_mean", "ra_var": "running_var"}
    names["steps"] = "num_batches_tracked"
    state = {names.get(key, key): tensor for key, tensor in renorm.items()}
    return filled(nn.BatchNorm1d(len(renorm["scale"]), eps), state)


def flattened(space: Space[Any]) -> list[nn.Module]:
    """The encoder flattens other arrays, so that an MLP stays a plain one."""
    is_volume = isinstance(space, spaces.Box) and len(space.shape) > 2
    return [nn.Flatten()] if is_volume else []


def joined(parts: Mapping[str, list[nn.Module]]) -> list[nn.Module]:
    each = {key: nn.Sequential(*own) if own else nn.Flatten() for key, own in parts.items()}
    return [ByKey(each)]


class Method(nn.Module):
    """One method of a module, such as the actor's side of a custom `mlp_extractor`."""

    def __init__(self, owner: nn.Module, name: str) -> None:
        super().__init__()
        self.owner, self.name = owner, name

    def forward(self, features: Tree) -> Tree:
        return getattr(self.owner, self.name)(features)


def _unrolled(module: nn.Module) -> list[nn.Module]:
    if is_chain(module) and not has_torch_hooks(module):
        return [layer for part in module._modules.values() if part for layer in _unrolled(part)]
    if _is_untouched(module, "BatchRenorm1d") and module.affine:
        return [from_renorm(module.state_dict(), module.eps).to(module.scale)]  # type: ignore[arg-type]
    return [module]


def _extractor(module: Any, space: Space[Any]) -> list[nn.Module]:
    if _is_untouched(module, "FlattenExtractor") or type(module) is nn.Flatten:
        return flattened(space)
    if _is_untouched(module, "NatureCNN"):
        return _unrolled(module.cnn) + _unrolled(module.linear)
    if _is_untouched(module, "CombinedExtractor"):
        parts = module.extractors.items()
        return joined({key: _extractor(part, space[key]) for key, part in parts})  # type: ignore[index]
    return [module]


class LiveModel(Model):
    def __init__(self, policy: Any, attributes: Mapping[str, Any]) -> None:
        self.policy = policy = getattr(policy, "_orig_mod", policy)  # What `torch.compile` wraps
        _check_policy(policy)
        self.attributes, self.state = attributes, policy.state_dict()
        self.masked = any(b.__name__ == "MaskableActorCriticPolicy" for b in type(policy).__mro__)
        actor = getattr(policy, "actor", policy)
        acting = getattr(policy, "q_net", getattr(policy, "quantile_net", actor))
        self.settings = {
            "squash_output": policy.squash_output,
            "normalize_images": acting.normalize_images,
            "use_expln": getattr(getattr(actor, "action_dist", None), "use_expln", False),
            "clip_mean": 0.0,  # Any such clip is among its own layers.
        }

    def _at(self, path: str) -> Any:
        return reduce(lambda owner, name: getattr(owner, name, None), path.split("."), self.policy)

    def has(self, path: str) -> bool:
        return self._at(path) is not None

    def layers(self, path: str, hidden: bool = False) -> Modules:
        mlp, module = self._at("mlp_extractor"), self._at(path)
        if path.startswith("mlp_extractor") and not _is_untouched(mlp, "MlpExtractor"):
            return [Method(mlp, _SIDES[path])] if path in _SIDES else []
        return _unrolled(module) if isinstance(module, nn.Module) else []

    def before_tanh(self, path: str) -> Modules:
        *layers, last = self.layers(path)
        if type(last) is not nn.Tanh:
            _refuse_overrides([f"{path} without a final Tanh"])
        return layers

    def extractor(self, path: str) -> Modules:
        return _extractor(self._at(path), self.policy.observation_space)


def _check_activation(policy: Any, name: str | None) -> None:
    """The model's own activation is used, so a name can only agree with it or be wrong."""
    kinds = {type(module) for module in policy.modules()} & set(ACTIVATIONS.values())
    if name is not None and kinds and activation_class(name) not in kinds:
        raise InputError(f"The model has no {name}. Leave out {option('activation')}.")


def live_actor(model: Any) -> nn.Module:
    """The model's own layers, of which `from_live_model` gives copies in the same order."""
    return networks_of(LiveModel(model.policy, vars(model)), []).actor


def follow_actor(model: Any) -> None:
    """Bring up to date what would otherwise pull a changed actor back to its old weights."""
    for name in ("actor", "q_net", "quantile_net"):
        if (target := getattr(model.policy, f"{name}_target", None)) is not None:
            target.load_state_dict(getattr(model.policy, name).state_dict())
    # ARS trains a vector of its own.
    if isinstance(getattr(model, "weights", None), Tensor):
        model.weights = nn.utils.parameters_to_vector(model.policy.parameters()).detach()


def from_live_model(model: Any, options: LoadOptions) -> HookedMesaPolicy:
    options.refuse("head", "module")
    _refuse_overrides([name for name in _overridden(model) if name.endswith(".predict")])
    _check_activation(model.policy, options.activation)
    parts, wrapper = LiveModel(model.policy, vars(model)), model.get_vec_normalize_env()
    if options.normalizer is None and wrapper is not None:
        _refuse_overrides([name for name in _overridden(wrapper) if "normalize_obs" in name])
    current = True if options.normalizer is None else None
    return assemble(parts, of_live_model(model, options.normalizer), type(model).__name__, current)
