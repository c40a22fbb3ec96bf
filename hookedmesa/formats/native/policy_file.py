"""Saving a policy as JSON and tensors, and opening it again."""

import math
from copy import deepcopy
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from hookedmesa.envs.spaces import array_spaces
from hookedmesa.errors import InputError
from hookedmesa.formats import container
from hookedmesa.formats.graphs.budget import MemoryLimit, check_limit
from hookedmesa.formats.graphs.program import Json, decoded, encoded
from hookedmesa.formats.native.networks import Tensors, built, capture, described
from hookedmesa.formats.normalizers import ByteEncoder
from hookedmesa.policy.actor import refuse_told
from hookedmesa.policy.branch import Branch
from hookedmesa.policy.distributions import ActionDistribution, Categorical, EpsilonGreedy, Gaussian
from hookedmesa.policy.encoder import DictEncoder, Encoder, ObservationEncoder, as_tensor, parts_of
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.info import DIVIDES_BYTES, EnvironmentRecord, PolicyInfo
from hookedmesa.policy.layers import has_torch_hooks
from hookedmesa.policy.sites import NORMALIZED
from hookedmesa.policy.trees import Rows, Tree, leaves
from hookedmesa.policy.wiring import InitialState, Memory
from hookedmesa.policy.wrapping import working_dtype

FORMAT_VERSION = 2
MAX_OBSERVED_VALUES = 2**22
_ABOUT = ("tier", "provenance", "training")
_SPACES = ("observation_space", "action_space")
_ENCODER_SETTINGS = ("shape", "clip", "categories", "raw_shape", "channels_first", "frames")
_SPACE_FIELDS = {
    "Box": ("low", "high"),
    "Discrete": ("n", "start"),
    "MultiDiscrete": ("nvec", "start"),
    "MultiBinary": ("n",),
}


class _Writer:
    """Each method describes a part in JSON, and adds its tensors under `path`."""

    def __init__(self, policy: HookedMesaPolicy) -> None:
        self.tensors: dict[str, Tensor] = {}
        code = capture(partial(_arguments, policy))
        self.network = partial(described, code=code, tensors=self.tensors)
        self.fields = {
            "net": self.network(policy.net, "net"),
            "head": policy.head.settings(),
            "encoder": self.encoder(policy.encoder),
            "memory": self.memory(policy.memory, "memory"),
            "critic": self.branch(policy.critic, "critic"),
            "distribution": self.distribution(policy.distribution),
            **{name: self.space(getattr(policy.info, name), name) for name in _SPACES},
            **{name: getattr(policy.info, name) for name in _ABOUT},
            "environment": policy.info.environment and asdict(policy.info.environment),
        }

    def encoder(self, encoder: Encoder) -> Json:
        stored = []
        for index, (key, part) in enumerate(parts_of(encoder).items()):
            self.tensors |= part.state_dict(prefix=f"encoder.{index}.")
            stored.append([key, {name: getattr(part, name) for name in _ENCODER_SETTINGS}])
        return stored

    def memory(self, memory: Memory | None, path: str) -> Json:
        """The state of one row, with each tensor's batch axis."""
        if memory is None:
            return None
        start = memory.unpack(memory.start(1))
        self.tensors |= {f"{path}.{index}": values for index, values in enumerate(leaves(start))}
        places = ({"state": [index, part.batch_axis]} for index, part in enumerate(memory.parts))
        return encoded(start, lambda _: next(places))

    def space(self, space: Space[Any] | None, path: str) -> Json:
        stored = []
        for index, (key, part) in enumerate({} if space is None else array_spaces(space).items()):
            kind = next(name for name in _SPACE_FIELDS if isinstance(part, getattr(spaces, name)))
            for name in _SPACE_FIELDS[kind]:
                self.tensors[f"{path}.{index}.{name}"] = as_tensor(getattr(part, name))
            stored.append([key, kind])
        return stored

    def branch(self, branch: Branch | None, path: str) -> Json:
        if branch is None:
            return None
        adapters = enumerate(branch.adapters)
        return {
            "net": self.network(branch.net, f"{path}.net"),
            "reads": branch.reads,
            "adapters": [self.network(each, f"{path}.adapters.{at}") for at, each in adapters],
            "memory": self.memory(branch.memory, f"{path}.memory"),
        }

    def distribution(self, distribution: ActionDistribution | None) -> Json:
        if isinstance(distribution, Gaussian):
            if distribution.log_std is not None:
                self.tensors["log_std"] = distribution.log_std
            return {"type": "Gaussian", "std": self.branch(distribution.branch, "std")}
        if isinstance(distribution, EpsilonGreedy):
            return {"type": "EpsilonGreedy", "epsilon": distribution.epsilon}
        return distribution and {"type": "Categorical"}


def _encoder(fields: Json, tensors: Tensors) -> Encoder:
    parts, kind = {}, ByteEncoder if fields["training"].get(DIVIDES_BYTES) else ObservationEncoder
    for index, (key, settings) in enumerate(fields["encoder"]):
        size = sum(settings["categories"] or ()) + math.prod(settings["shape"] or ())
        check_limit(size, MAX_OBSERVED_VALUES, "numbers in an observation")
        mean, std = (tensors.get(f"encoder.{index}.{name}") for name in ("mean", "std"))
        chosen = {name: settings[name] for name in _ENCODER_SETTINGS if name in settings}
        parts[str(key)] = kind(mean=mean, std=std, **chosen)
    return parts[""] if "" in parts else DictEncoder(parts)


def _memory(stored: Json, path: str, tensors: Tensors) -> InitialState | None:
    def part(rows: int, place: list[int]) -> Tensor:
        return tensors[f"{path}.{place[0]}"].repeat_interleave(rows, dim=place[1])

    return None if stored is None else lambda rows: decoded(stored, {"state": partial(part, rows)})


def _space(stored: Json, path: str, tensors: Tensors) -> Space[Any] | None:
    parts: dict[str, Space[Any]] = {}
    for index, (key, kind) in enumerate(stored):
        fields = {name: tensors[f"{path}.{index}.{name}"].numpy() for name in _SPACE_FIELDS[kind]}
        if kind == "Box":
            parts[key] = spaces.Box(fields["low"], fields["high"], dtype=fields["low"].dtype)
        else:
            parts[key] = getattr(spaces, kind)(**{n: v.tolist() for n, v in fields.items()})
    return parts.get("", spaces.Dict(list(parts.items())) if parts else None)


def _branch(stored: Json, path: str, tensors: Tensors) -> Branch:
    memory = _memory(stored["memory"], f"{path}.memory", tensors)
    branch = Branch(built(stored["net"], f"{path}.net", tensors), stored["reads"], memory)
    for index, adapter in enumerate(stored["adapters"]):
        branch.adapters[index] = built(adapter, f"{path}.adapters.{index}", tensors)
    return branch


def _distribution(stored: Json, tensors: Tensors) -> ActionDistribution:
    if stored["type"] == "Gaussian":
        std = stored["std"]
        return Gaussian(tensors["log_std"] if std is None else _branch(std, "std", tensors))
    return Categorical() if stored["type"] == "Categorical" else EpsilonGreedy(stored["epsilon"])


def _chain_of_version_1(description: Json) -> Json:
    if not isinstance(description, list):
        return description
    children = [[str(index), _chain_of_version_1(child)] for index, child in enumerate(description)]
    return {"type": "Sequential", "children": children}


def _from_version_1(tensors: dict[str, Tensor], fields: Json) -> tuple[dict[str, Tensor], Json]:
    """It held one Sequential on one flat observation."""
    names = {"obs_mean": "encoder.0.mean", "obs_std": "encoder.0.std"}
    old = fields["encoder"]
    encoder = {
        "shape": list(tensors["obs_mean"].shape),
        "clip": old["obs_clip"],
        "categories": old["obs_categories"],
        "raw_shape": old["obs_shape"],
        "channels_first": False,
    }
    return {names.get(name, name): values for name, values in tensors.items()}, fields | {
        "net": _chain_of_version_1(fields["net"]),
        "encoder": [["", encoder]],
        # It did not record whether a discrete head's inputs are logits or action values.
        "distribution": None,
        **dict.fromkeys(("memory", "critic", "environment")),
        "observation_space": [],
        "action_space": [],
    }


def _example(policy: HookedMesaPolicy, rows: int) -> Rows:
    """Random rows of the normalised observation."""
    random, inputs = torch.Generator().manual_seed(rows), {}
    for key, part in parts_of(policy.encoder).items():
        values = torch.rand(rows, *part.input_shape, generator=random).to(policy.dtype)
        inputs[key] = values.round().long() if part.keeps_integers else values
    return inputs.get("", inputs)


@torch.no_grad()
def _arguments(policy: HookedMesaPolicy, rows: int) -> dict[nn.Module, Tree]:
    """Those of each network. Run apart, the actor is seen without the taps that feed the others."""
    branches = [part for part in policy.modules() if isinstance(part, Branch)]
    read: dict[str, Tree] = {}
    taps: Any = {site: partial(read.setdefault, site) for each in branches for site in each.reads}
    policy.run(_example(policy, rows), taps, policy.first_memory(rows), start=NORMALIZED)
    calls: dict[HookedMesaPolicy | Branch, list[Tree]] = {policy: [_example(policy, rows)]}
    calls |= {branch: branch.inputs(read) for branch in branches}
    for part, given in calls.items():
        if part.memory is not None:
            given.append(part.memory.unpack(part.memory.start(rows)))
    return {part.net: given for part, given in calls.items()}


@torch.no_grad()
def _two_steps(policy: HookedMesaPolicy, rows: int) -> list[Tensor]:
    given = _example(policy, rows)
    first = policy.run(given, {}, policy.first_memory(rows), start=NORMALIZED, whole=True)
    return leaves([first, policy.run(given, {}, first.memory, start=NORMALIZED, whole=True)])


def _checked_content(policy: HookedMesaPolicy) -> bytes:
    for module in policy.modules():
        if has_torch_hooks(module) or isinstance(module, torch.jit.ScriptModule):
            raise InputError(f"its {module._get_name()} is TorchScript, or has torch hooks")
    written = _Writer(policy)
    content = container.encode("policy", FORMAT_VERSION, written.tensors, written.fields)
    copy = policy_from_bytes(content)
    for rows in (1, 7):
        for a, b in zip(_two_steps(policy, rows), _two_steps(copy, rows), strict=True):
            if a.shape != b.shape or not torch.allclose(a.double(), b.double(), 1e-4, 1e-5, True):
                raise InputError("a copy rebuilt from its layers does not act as it does")
    return content


def policy_to_bytes(policy: HookedMesaPolicy) -> bytes:
    if not isinstance(policy, HookedMesaPolicy):
        raise InputError(
            f"Only a HookedMesaPolicy can be saved, and this is of type {type(policy).__name__}. "
            "Wrap a network in one, or use export(), which takes any source of a policy. "
            "A controller has no file."
        )
    if policy.has_hooks:
        raise InputError(
            f"{policy.info.name} has hooks attached, which a file cannot hold. Call "
            "reset_hooks(including_permanent=True) to save it without them."
        )
    refuse_told(policy, "no file holds")
    policy.site("action")
    policy = deepcopy(policy).to("cpu", working_dtype(policy.net)).eval()
    # Each environment says anew where its discrete actions and observations start.
    policy.head.first = None
    if policy.info.head_unstated and policy.head.kind == "identity":
        policy = policy.variant(head=ActionHead("clip", env_bounds=True).to(policy.head.low))
    try:
        return _checked_content(policy)
    except (InputError, RuntimeError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise InputError(
            f"{policy.info.name} cannot be saved without its code: {cause}. Keep its state_dict() "
            "with torch.save, and load that with module=, which names your own class."
        ) from error


def policy_from_bytes(content: bytes) -> HookedMesaPolicy:
    tensors, fields = container.decode("policy", FORMAT_VERSION, content)
    if fields["version"] == 1:
        tensors, fields = _from_version_1(tensors, fields)
    about = {name: fields[name] for name in _ABOUT}
    about |= {name: _space(fields[name], name, tensors) for name in _SPACES}
    environment = fields["environment"] and EnvironmentRecord.from_dict(fields["environment"])
    net = built(fields["net"], "net", tensors)
    critic = fields["critic"] and _branch(fields["critic"], "critic", tensors)
    distribution = fields["distribution"] and _distribution(fields["distribution"], tensors)
    # Wrapping a network runs it.
    with MemoryLimit():
        return HookedMesaPolicy(
            net,
            head=ActionHead(**fields["head"]),
            encoder=_encoder(fields, tensors),
            initial_state=_memory(fields["memory"], "memory", tensors),
            critic=critic,
            distribution=distribution,
            info=PolicyInfo(format="hookedmesa", environment=environment, **about),
        )
