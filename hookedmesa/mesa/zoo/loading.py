"""Loading what the bundled names stand for, or the original owner's policies in their place."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from hookedmesa.analyses.pairs import SIDE_NAMES, Pair
from hookedmesa.csv_files import Row, read_rows
from hookedmesa.errors import InputError, reading
from hookedmesa.formats.detect import read_policy
from hookedmesa.formats.options import LoadOptions
from hookedmesa.formats.sources import load_policy
from hookedmesa.mesa.field.environment import CONTROLLERS
from hookedmesa.mesa.recipe import TIERS
from hookedmesa.mesa.zoo import catalogue
from hookedmesa.policy.controllers import Controller
from hookedmesa.policy.hooked_policy import HookedMesaPolicy


def load_bundled(name: str, options: LoadOptions) -> HookedMesaPolicy:
    stored = catalogue.SIDES.get(name, name)
    policy = read_policy(catalogue.weights_path(stored), options)
    if policy.info.sha256 != catalogue.read_manifest()[stored]["sha256"]:
        raise InputError(f"The bundled {name} does not match its SHA-256. Reinstall hookedmesa.")
    policy.info = replace(policy.info, name=name, source=f"bundled: {stored}")
    return policy


def load_controller(name: str, options: LoadOptions) -> Controller:
    options.refuse_all()
    return CONTROLLERS[name]


def load_bundled_pair(name: str, root: str | Path | None) -> Pair:
    """With `root`, the study's original checkpoints under that folder."""
    bundled = [f"{name}/{side}" for side in SIDE_NAMES]
    sides = bundled if root is None else [Path(root, file) for file in catalogue.ORIGINALS[name]]
    return Pair(
        load_policy(sides[0]), load_policy(sides[1]), SIDE_NAMES, name, catalogue.PAIRS[name]
    )


@dataclass(frozen=True)
class Member:
    """`role` is the catalogue's name for the policy's recipe, where that is known."""

    policy: HookedMesaPolicy
    role: str | None
    tier: str
    family: str
    mix: float | None


def bundled_member(name: str) -> Member:
    recipe = catalogue.ZOO[name].recipe
    family = "curriculum" if recipe.then else recipe.objective.partition("-")[0]
    return Member(load_policy(name), name, recipe.tier, family, recipe.mix)


def _role(row: Row, tier: str, family: str, mix: float | None) -> str | None:
    """Read from the row's words, and only where they leave one choice."""
    words = " ".join(map(row.text, ("policy_id", "policylabel", "training_slug"))).lower()
    if "curriculum" in family or "curriculum" in words:
        return None
    if "mix" in family and mix is not None:
        objective = f"mixed-{mix:g}"
    elif "sig" in family:
        shapes = [shape for shape in ("terminal", "threshold") if shape in f"{family} {words}"]
        objective = f"signature-{'-'.join(shapes) or 'integrated'}"
    else:
        objective = "reward" if "reward" in family else ""
    return f"{tier}-{objective}" if f"{tier}-{objective}" in catalogue.ZOO else None


def original_members(root: Path) -> list[Member]:
    """The rows of the owner's policies-summary.csv. A file is found by its slug, never by λ."""
    members: dict[str, Member] = {}
    with reading(root / catalogue.ORIGINAL_SUMMARY, "the study's policies-summary.csv"):
        required = ("policy_id", "family", "tier", "training_slug")
        for row in read_rows(root / catalogue.ORIGINAL_SUMMARY, required):
            name, slug = row.text("policy_id"), row.text("training_slug")
            if not slug or Path(slug).name != slug or "\\" in slug:
                raise row.problem(f"the training_slug {slug!r} is not a file name")
            if not name or name in members:
                raise row.problem(f"the policy_id {name!r} is empty or repeats")
            tier, family = row.text("tier").lower(), row.text("family").lower()
            mix = None if math.isnan(row.number("lambda")) else row.number("lambda")
            if tier not in TIERS:
                raise row.problem(f"the tier {row.text('tier')!r} is not one of {', '.join(TIERS)}")
            if mix is not None and not 0 <= mix <= 1:
                raise row.problem(f"lambda is {mix:g}, not between 0 and 1")
            policy = load_policy(root / catalogue.ORIGINAL_CHECKPOINTS / f"{slug}.pt")
            policy.info = replace(policy.info, name=name, tier=tier)
            members[name] = Member(policy, _role(row, tier, family, mix), tier, family, mix)
    roles = [member.role for member in members.values()]
    return [m if roles.count(m.role) == 1 else replace(m, role=None) for m in members.values()]
