"""One policy that acts as an edited or mixed one does, and that a file can hold."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hookedmesa.analyses.channels import ReplaceValues
from hookedmesa.analyses.export.check import agreement, checked_content, invented, states, stepping
from hookedmesa.analyses.export.folding import folded
from hookedmesa.analyses.export.switching import switching, with_constant
from hookedmesa.analyses.failures.monitor import Monitor
from hookedmesa.analyses.rules import Where
from hookedmesa.episodes.trial import Trial, private_copy
from hookedmesa.errors import InputError, option
from hookedmesa.formats import container
from hookedmesa.formats.native.built_in import with_taps_built_in
from hookedmesa.formats.native.policy_file import policy_to_bytes
from hookedmesa.interventions.donors import Constant, Live
from hookedmesa.interventions.edits import Add, Affine, Remap, Replace, ReplaceSubspace, Switch
from hookedmesa.interventions.intervention import (
    Agent,
    Intervened,
    Intervention,
    as_site_rows,
    members,
    unwrapped,
)
from hookedmesa.policy.actor import refuse_told
from hookedmesa.policy.encoder import parts_of
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.info import DIVIDES_BYTES
from hookedmesa.policy.names import name_apart
from hookedmesa.policy.sites import ACTION, OBSERVATION, Site

# A key of `PolicyInfo.training`: the `origin` of the policy that was edited.
EDITED_FROM = "edited_from"
_EDITS = (Replace, ReplaceSubspace, Add, Affine, Remap, ReplaceValues, Switch)


def _refusal(each: Intervention) -> str:
    """Why no file can hold it, or nothing."""
    when = each.when
    if isinstance(when, Where):
        if unseen := [n for n in sorted(when.rule.columns) if n > when.signals.step_column]:
            return (
                f"acts by a rule on {when.signals.labels[unseen[0]]}. A file sees only the "
                "observation's channels and the number of the step."
            )
    elif isinstance(when, Monitor):
        if when.policy is not None and when.site not in when.policy.stops:
            return (
                f"acts on a monitor of {when.site}, which is no layer of a plain Sequential. Only "
                "such a layer, or the observation, can be read for a `when`."
            )
    elif when is not None:
        return (
            "acts at some steps, which a function chooses. A file holds no code: only a monitor, "
            "or a rule on the observation's channels and the number of the step."
        )
    if type(each.edit) not in _EDITS or (type(each.edit) is Switch and each.site != ACTION):
        return "has an edit other than Replace, ReplaceSubspace, Add, Affine and Remap."
    if type(each.donor) is not Constant and (type(each.donor), each.site) != (Live, ACTION):
        return f"has a donor other than Constant, or Live at {ACTION}."
    return ""


def edit_words(each: Intervention) -> str:
    edit, when, words = each.edit, each.when, f"{type(each.edit).__name__} at {each.site}"
    if isinstance(each.donor, Live) and isinstance(edit, Switch):
        words = f"taking action {edit.new} for {edit.old} where {title(each.donor.policy)} would"
    elif isinstance(each.donor, Live) and isinstance(edit, Replace):
        parts = "" if edit.units is None else f" action {'+'.join(map(str, edit.units))}"
        words = f"handing over{parts} to {title(each.donor.policy)}"
    elif isinstance(each.donor, Live):
        words += f" from {title(each.donor.policy)}"
    if isinstance(when, Where):
        words += f" {'where' if when.inside else 'except where'} {when.rule.words(when.signals)}"
    return words + (" while the monitor's alarm is up" if isinstance(when, Monitor) else "")


def title(agent: Agent) -> str:
    """Such as "ppo, handing over to sac where angle is below 0.7", after any name of its own."""
    driver, arm = unwrapped(agent)
    mixed = [edit_words(each) for each in arm if isinstance(each.donor, Live)]
    words = ", ".join([driver.info.name, *mixed])
    return words if agent.info.name in ("", driver.info.name) else f"{agent.info.name} ({words})"


def weights_digest(net: nn.Module) -> str:
    """The same for any file or model that holds these weights."""
    each = (weight.detach().cpu().double().numpy().tobytes() for weight in net.parameters())
    return hashlib.sha256(b"".join(sorted(hashlib.sha256(w).digest() for w in each))).hexdigest()


def origin(policy: HookedMesaPolicy) -> dict[str, Any]:
    """What `write_back` must know of the policy that was edited."""
    statistics = {
        key: [None if each is None else each.tolist() for each in (part.mean, part.std)]
        for key, part in parts_of(policy.encoder).items()
    }
    return {"weights": weights_digest(policy.net), "statistics": statistics}


def on_cpu(agent: Agent, trial: Trial | None = None) -> Any:
    """A private copy with every network fitted to the `trial`. Anything else is refused."""
    driver, arm = unwrapped(agent)
    ready = private_copy(driver, "cpu")
    ready = ready if trial is None else trial.fitted(ready)
    for index, each in enumerate(arm):
        if not isinstance(each, Intervention):
            raise InputError(f"A {type(each).__name__} is not an Intervention.")
        if refusal := _refusal(each):
            raise InputError(f"No file can hold the intervention at {each.site}: it {refusal}")
        if isinstance(each.donor, Live):
            arm[index] = replace(each, donor=Live(on_cpu(each.donor.policy, trial)))
    if not isinstance(agent, Intervened):
        return ready
    own = Intervened(ready, arm, "" if agent.name == driver.info.name else agent.name)
    name_apart(members(own))
    return own


def _applied(site: Site, edits: Sequence[Intervention], value: Tensor) -> Tensor:
    for each in edits:
        value = with_constant(each, site, value) if each.site == site.name else value
    return value


def _plain(policy: HookedMesaPolicy, each: Intervention) -> Intervention:
    """In operations that every runtime has. Any misfit is refused here, in the edit's own words."""
    site = policy.site(each.site)
    if isinstance(each.donor, Constant):
        rows = as_site_rows(torch.as_tensor(each.donor.value).detach(), site, 1).contiguous()
        each = replace(each, donor=Constant(rows[0]))
    own = each if isinstance(each.donor, Constant) else replace(each, donor=Constant())
    if not with_constant(own, site, torch.zeros(1, *site.shape).to(policy.dtype)).isfinite().all():
        raise InputError(f"The edit of {site.name} holds NaN or infinite values.")
    if isinstance(each.edit, Replace) and not (site.name == ACTION and policy.head.discrete):
        taken = each.edit(torch.zeros(site.units), torch.ones(site.units))
        each = replace(each, edit=ReplaceValues(taken.bool()))
    return replace(each, site=site.name)


def _edited(policy: HookedMesaPolicy, arm: list[Intervention]) -> HookedMesaPolicy:
    """With edits that act at every step."""
    refuse_told(policy, "no file holds")
    if not arm:
        return policy
    arm = [replace(each, when=None) for each in arm]
    if (simple := folded(policy, arm)) is not None:
        # Weights that two layers share show only here.
        with suppress(InputError):
            agreement(Intervened(policy, arm, ""), invented(policy), stepping(simple))
            return simple
    taps = {each.site: partial(_applied, policy.site(each.site), arm) for each in arm}
    return with_taps_built_in(policy, taps)


def _joined(agent: Agent, driver: HookedMesaPolicy, arm: list[Intervention]) -> HookedMesaPolicy:
    if any(each.when is not None or each.site in (OBSERVATION, ACTION) for each in arm):
        for member in members(agent):
            assert isinstance(member, HookedMesaPolicy)
            is_image = any(len(part.shape or ()) > 1 for part in parts_of(member.encoder).values())
            if is_image and member.info.training.get(DIVIDES_BYTES):
                raise InputError(
                    f"{member.info.name} divides its images by 255 if they come as bytes, which "
                    f"only its environment tells. Export it with {option('env', 'ID')}."
                )
    inner, last = list[Intervention](), list[Intervention]()
    for each in (_plain(driver, each) for each in arm):
        if isinstance(each.donor, Live):
            each = replace(each, donor=Live(built_in(each.donor.policy)))
        (last if each.site == ACTION else inner).append(each)
    if last or any(each.when is not None for each in inner):
        return switching(driver, inner, last, partial(_edited, driver))
    return _edited(driver, inner)


@torch.inference_mode(False)
def built_in(agent: Agent, edits: Sequence[str] | None = None) -> HookedMesaPolicy:
    """One policy, on the CPU, that acts as `agent` does and that a file can hold.

    Where gains and offsets fold into its numbers, it keeps its layers, critic and distribution.
    Whatever cannot be expressed raises an InputError. `edits` say what is built in, for its
    provenance.
    """
    agent = on_cpu(agent)
    driver, arm = unwrapped(agent)
    assert isinstance(driver, HookedMesaPolicy)
    if not isinstance(agent, Intervened):
        return driver
    policy, said = _joined(agent, driver, arm), title(agent)
    try:
        agreement(agent, states(agent, policy, None), stepping(policy))
    except InputError as error:
        cause = str(error).rstrip(".")
        raise InputError(f"One network cannot act as {said} does: {cause}.") from error
    others = "; ".join(each for each in edits or map(edit_words, arm) if each not in said)
    history = [driver.info.provenance, f"It is {said}." if said != driver.info.name else None]
    history.append(f"Edited: {others}." if others else None)
    info = replace(
        policy.info,
        name=agent.info.name or said,
        sha256=None,
        provenance=" ".join(filter(None, history)) or None,
        training={**driver.info.training, EDITED_FROM: origin(driver)},
        inputs=tuple(dict.fromkeys(path for each in members(agent) for path in each.info.inputs)),
    )
    return policy.variant(info=info)


def save_policy(policy: Agent, path: str | Path, overwrite: bool = False) -> None:
    """Write a policy for `from_pretrained`, with its normaliser, head, memory and critic.

    Torch's own layers are stored by name, and a custom `forward` as the list of layers and tensor
    operations that it calls. A policy that cannot be rebuilt from those is refused.

    Args:
        policy: One without hooks, or an edited one or a hybrid, as `export` takes them.
        path: A new `.safetensors` file.
        overwrite: Whether it may replace one.
    """
    if isinstance(policy, Intervened):
        agent, joined = on_cpu(policy), built_in(policy)
        content, _ = checked_content(joined, agent, states(agent, joined, None), None, False)
    else:
        content = policy_to_bytes(policy)  # type: ignore[arg-type]
    container.write(Path(path), content, overwrite)
