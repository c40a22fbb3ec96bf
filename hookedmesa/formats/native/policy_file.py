"""Saving a policy, and opening it again."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hookedmesa.errors import InputError
from hookedmesa.formats import container
from hookedmesa.formats.native import networks, parts, version_1
from hookedmesa.formats.native.budget import Budget
from hookedmesa.formats.native.capture import Captured, capture
from hookedmesa.formats.native.values import Json
from hookedmesa.policy.actor import Outcome
from hookedmesa.policy.branch import Branch
from hookedmesa.policy.distributions import ActionDistribution, Categorical, EpsilonGreedy, Gaussian
from hookedmesa.policy.encoder import parts_of
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.info import EnvironmentRecord, PolicyInfo
from hookedmesa.policy.layers import has_torch_hooks
from hookedmesa.policy.sites import NORMALIZED
from hookedmesa.policy.trees import Rows, Tree, leaves
from hookedmesa.policy.wrapping import working_dtype

FORMAT_VERSION = 2
Code = Mapping[nn.Module, Captured]
_ABOUT = ("tier", "provenance", "training")
_SPACES = ("observation_space", "action_space")
_INSTEAD = (
    "Keep its state_dict() with torch.save, and load that with module=, which names your own class."
)


def _describe_branch(
    branch: Branch | None, path: str, code: Code, tensors: dict[str, Tensor]
) -> Json:
    return branch and {
        "net": networks.described(branch.net, f"{path}.net", code, tensors),
        "reads": branch.reads,
        "adapters": [
            networks.described(adapter, f"{path}.adapters.{index}", code, tensors)
            for index, adapter in enumerate(branch.adapters)
        ],
        "memory": parts.describe_memory(branch.memory, f"{path}.memory", tensors),
    }


def _build_branch(described: Json, path: str, tensors: Mapping[str, Tensor]) -> Branch:
    memory = parts.build_memory(described["memory"], f"{path}.memory", tensors)
    branch = Branch(
        networks.built(described["net"], f"{path}.net", tensors), described["reads"], memory
    )
    for index, adapter in enumerate(described["adapters"]):
        branch.adapters[index] = networks.built(adapter, f"{path}.adapters.{index}", tensors)
    return branch


def _describe_distribution(
    distribution: ActionDistribution | None, code: Code, tensors: dict[str, Tensor]
) -> Json:
    if isinstance(distribution, Gaussian):
        if distribution.log_std is not None:
            tensors["log_std"] = distribution.log_std
        return {
            "type": "Gaussian",
            "std": _describe_branch(distribution.branch, "std", code, tensors),
        }
    if isinstance(distribution, EpsilonGreedy):
        return {"type": "EpsilonGreedy", "epsilon": distribution.epsilon}
    return distribution and {"type": "Categorical"}


def _build_distribution(
    described: Json, tensors: Mapping[str, Tensor]
) -> ActionDistribution | None:
    if described is None:
        return None
    if described["type"] == "Gaussian":
        std = described["std"]
        return Gaussian(tensors["log_std"] if std is None else _build_branch(std, "std", tensors))
    return (
        Categorical() if described["type"] == "Categorical" else EpsilonGreedy(described["epsilon"])
    )


def _example(policy: HookedMesaPolicy, rows: int) -> Rows:
    """Random rows of the normalised observation."""
    random, inputs = torch.Generator().manual_seed(rows), {}
    for key, part in parts_of(policy.encoder).items():
        values = torch.rand(rows, *part.input_shape, generator=random).to(policy.dtype)
        inputs[key] = values.round().long() if part.keeps_integers else values
    return inputs.get("", inputs)


def _two_steps(policy: HookedMesaPolicy, rows: int) -> list[Outcome]:
    given = _example(policy, rows)
    first = policy.run(given, {}, policy.first_memory(rows), start=NORMALIZED, whole=True)
    return [first, policy.run(given, {}, first.memory, start=NORMALIZED, whole=True)]


@torch.no_grad()
def _arguments(policy: HookedMesaPolicy, rows: int) -> dict[nn.Module, Tree]:
    """Those of each network. Run apart, the actor is seen without the taps that feed the others."""
    branches = [part for part in policy.modules() if isinstance(part, Branch)]
    read: dict[str, Tree] = {}
    taps: dict[str, Any] = {
        site: partial(read.setdefault, site) for branch in branches for site in branch.reads
    }
    policy.run(_example(policy, rows), taps, policy.first_memory(rows), start=NORMALIZED)
    calls: dict[HookedMesaPolicy | Branch, list[Tree]] = {policy: [_example(policy, rows)]}
    calls |= {branch: branch.inputs(read) for branch in branches}
    for part, given in calls.items():
        if part.memory is not None:
            given.append(part.memory.unpack(part.memory.start(rows)))
    return {part.net: given for part, given in calls.items()}


def _encode(policy: HookedMesaPolicy) -> bytes:
    for module in policy.modules():
        if has_torch_hooks(module) or isinstance(module, torch.jit.ScriptModule):
            raise InputError(f"its {module._get_name()} is TorchScript, or has torch hooks")
    code, tensors = capture(partial(_arguments, policy)), dict[str, Tensor]()
    fields = {
        "net": networks.described(policy.net, "net", code, tensors),
        "head": policy.head.settings(),
        "encoder": parts.describe_encoder(policy.encoder, tensors),
        "memory": parts.describe_memory(policy.memory, "memory", tensors),
        "critic": _describe_branch(policy.critic, "critic", code, tensors),
        "distribution": _describe_distribution(policy.distribution, code, tensors),
        **{
            name: parts.describe_space(getattr(policy.info, name), name, tensors)
            for name in _SPACES
        },
        **{name: getattr(policy.info, name) for name in _ABOUT},
        "environment": policy.info.environment and asdict(policy.info.environment),
    }
    return container.encode("policy", FORMAT_VERSION, tensors, fields)


@torch.no_grad()
def _check_copy(policy: HookedMesaPolicy, copy: HookedMesaPolicy) -> None:
    for rows in (1, 7):
        ours, theirs = (_two_steps(each, rows) for each in (policy, copy))
        for a, b in zip(leaves(ours), leaves(theirs), strict=True):
            if a.shape != b.shape or not torch.allclose(a.double(), b.double(), 1e-4, 1e-5, True):
                raise InputError("a copy rebuilt from its layers does not act as it does")


def policy_to_bytes(policy: HookedMesaPolicy) -> bytes:
    if not isinstance(policy, HookedMesaPolicy):
        raise InputError(
            f"Only a HookedMesaPolicy can be saved, and this is of type {type(policy).__name__}. "
            "Wrap a network in one, or use export(), which takes any source of a policy and "
            "builds in constant edits. A mix that runs two policies has no file: save each."
        )
    if policy.has_hooks:
        raise InputError(
            f"{policy.info.name} has hooks attached, which a file cannot hold. Call "
            "reset_hooks(including_permanent=True) to save it without them."
        )
    policy.site("action")
    policy = deepcopy(policy).to("cpu", working_dtype(policy.net)).eval()
    # Each environment says anew where its discrete actions and observations start.
    policy.head.first = None
    try:
        content = _encode(policy)
        _check_copy(policy, policy_from_bytes(content))
    except (InputError, RuntimeError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise InputError(
            f"{policy.info.name} cannot be saved without its code: {cause}. {_INSTEAD}"
        ) from error
    return content


def policy_from_bytes(content: bytes) -> HookedMesaPolicy:
    tensors, fields = container.decode("policy", FORMAT_VERSION, content)
    if fields["version"] == 1:
        tensors, fields = version_1.migrated(tensors, fields)
    about = {name: fields[name] for name in _ABOUT}
    about |= {name: parts.build_space(fields[name], name, tensors) for name in _SPACES}
    environment = fields["environment"] and EnvironmentRecord.from_dict(fields["environment"])
    net = networks.built(fields["net"], "net", tensors)
    critic = fields["critic"] and _build_branch(fields["critic"], "critic", tensors)
    distribution = _build_distribution(fields["distribution"], tensors)
    # Wrapping a network runs it.
    with Budget():
        return HookedMesaPolicy(
            net,
            head=ActionHead(**fields["head"]),
            encoder=parts.build_encoder(fields["encoder"], tensors),
            initial_state=parts.build_memory(fields["memory"], "memory", tensors),
            critic=critic,
            distribution=distribution,
            info=PolicyInfo(format="hookedmesa", environment=environment, **about),
        )


def save_policy(policy: HookedMesaPolicy, path: str | Path, overwrite: bool = False) -> None:
    """Write a policy for `from_pretrained`, with its normaliser, head, memory and critic.

    Torch's own layers are stored by name, and a custom `forward` as the list of layers and tensor
    operations that it calls. A policy that cannot be rebuilt from those is refused.

    Args:
        policy: One without hooks.
        path: A new `.safetensors` file.
        overwrite: Whether it may replace one.
    """
    container.write(Path(path), policy_to_bytes(policy), overwrite)
