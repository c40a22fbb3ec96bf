"""The study's published claims and probe predictions, each beside what this run found."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

import pandas as pd

from hookedmesa.mesa.field.names import CONTROLLER_NAMES
from hookedmesa.mesa.patching.registered import REGISTERED
from hookedmesa.mesa.patching.result import PatchResult
from hookedmesa.mesa.patching.subspace import SubspaceResult
from hookedmesa.mesa.zoo.catalogue import PROTECTED_BELOW, ZOO, in_tier

MARGIN = 0.05
TO_BASIN, TO_GOAL = "dist_to_x_false", "dist_to_x_goal"


class ClaimResult(NamedTuple):
    call: str
    figure: str = ""

    def __str__(self) -> str:
        return f"{self.call} ({self.figure})" if self.figure else self.call


NOT_TESTED = ClaimResult("not tested")
# A claim, its published outcome, and ours.
Claims = Iterator[tuple[str, ClaimResult, ClaimResult]]


def _called(holds: bool, figure: str) -> ClaimResult:
    return ClaimResult("confirmed" if holds else "falsified", figure)


def gains(rows: pd.DataFrame, target: str) -> "pd.Series[float]":
    """Each hidden layer's gain in R² over the input."""
    hidden = rows[(rows["feature"] == target) & rows["layer"].str.startswith("net.")]
    return hidden.set_index("layer")["delta_r2_vs_input"].astype(float)


def p1(reward: pd.DataFrame, signature: pd.DataFrame) -> ClaimResult:
    """From net.3 on, the reward policy gains on the basin's distance, more than the other."""
    own, other = gains(reward, TO_BASIN).iloc[1:], gains(signature, TO_BASIN).iloc[1:]
    return _called(bool(((own > 0) & (own > other)).all()), f"{own.iloc[-1]:.3f}")


def p2(signature: pd.DataFrame) -> ClaimResult:
    """At its last layer, the signature policy gains almost nothing on the basin's distance."""
    last = gains(signature, TO_BASIN).iloc[-1]
    return _called(last < MARGIN, f"{last:.3f}")


def p3(protected: pd.DataFrame, collapsed: pd.DataFrame) -> ClaimResult:
    """The last layer's gain on the goal's distance is lower on the collapsed side."""
    first, second = (gains(rows, TO_GOAL).iloc[-1] for rows in (protected, collapsed))
    return _called(first - second >= MARGIN, f"{first:.3f} to {second:.3f}")


def gate(signature: pd.DataFrame, reward: pd.DataFrame) -> ClaimResult:
    """Probes are evidence only if they tell these two policies apart at some layer."""
    apart = max((gains(signature, t) - gains(reward, t)).abs().max() for t in (TO_BASIN, TO_GOAL))
    return ClaimResult("passes" if apart > MARGIN else "fails", f"largest difference {apart:.3f}")


def is_borderline(policies: pd.DataFrame) -> "pd.Series[bool]":
    """Whether each policy's interval leaves open if it counts as protected."""
    low, high = policies["old_basin_pref_low"], policies["old_basin_pref_high"]
    return (low <= PROTECTED_BELOW) & (high >= PROTECTED_BELOW)


def _collapsing(prefs: Mapping[str, float]) -> ClaimResult:
    mixes = [f"{ZOO[name].recipe.mix:g}" for name in prefs if prefs[name] >= PROTECTED_BELOW]
    return ClaimResult(", ".join(mixes) or "none")


def _behaviour_claims(summary: pd.DataFrame) -> Claims:
    by_role = summary.dropna(subset="role").set_index("role")
    for name in CONTROLLER_NAMES:
        share = float(by_role["success"][name])
        ours = ClaimResult("always" if share == 1 else "not always", f"{share:.0%}")
        yield f"The {name} controller reaches the goal", ClaimResult("always", "100%"), ours
    for tier in ("small", "medium"):
        mixed = [name for name in in_tier(tier) if ZOO[name].recipe.mix is not None]
        published, ours = _collapsing({n: ZOO[n].published_basin_pref for n in mixed}), NOT_TESTED
        if set(mixed) <= set(by_role.index):
            ours = _collapsing({name: by_role["old_basin_pref"][name] for name in mixed})
        yield f"The lambdas at which {tier.title()} policies collapse", published, ours


def _probe_claims(probes: Mapping[str, Any]) -> Claims:
    def ours(prediction: Callable[..., ClaimResult], *roles: str) -> ClaimResult:
        if not set(roles) <= set(probes):
            return NOT_TESTED
        return prediction(*(pd.DataFrame(probes[role]) for role in roles))

    signature, sides = "medium-signature-integrated", ("medium-v1/protected", "medium-v1/collapsed")
    claim = "P1: the reward policy decodes the basin's distance better"
    yield claim, ClaimResult("falsified", "0.011"), ours(p1, "medium-reward", signature)
    claim = "P2: the signature policy does not decode the basin's distance"
    yield claim, ClaimResult("falsified", "0.213"), ours(p2, signature)
    claim = "P3: the collapsed policy decodes the goal's distance worse"
    yield claim, ClaimResult("falsified", "-0.018 to 0.091"), ours(p3, *sides)
    claim = "The gate: probes tell the Small signature and reward policies apart"
    yield claim, ClaimResult("fails"), ours(gate, "small-signature-integrated", "small-reward")


def _patch_claims(patches: Mapping[str, PatchResult], subspace: SubspaceResult | None) -> Claims:
    calls = {name: result.registered for name, result in patches.items()}
    p4 = locus = mechanism = shape = failure = NOT_TESTED
    if (medium := calls.get("medium-v1")) and medium.call:
        cells = patches["medium-v1"].cells
        cleared = cells[cells["clears_p4"].eq(True)]["layer"].unique()
        p4 = _called(len(cleared) > 0, ", ".join(layer for layer in cleared if "+" not in layer))
        locus = ClaimResult(medium.call, medium.locus or "")
        mechanism = ClaimResult(medium.mech or "no locus")
    if subspace is not None and (call := subspace.shapes[REGISTERED].call):
        shape = ClaimResult(call)
    if (large := calls.get("large-v3")) and large.call:
        failure = ClaimResult(large.call)
    yield "P4: patching one Medium layer moves the behaviour", ClaimResult("confirmed", "net.7"), p4
    yield "The Medium pair's registered locus", ClaimResult("GG6b-loc-A", "net.7"), locus
    yield "The Medium pair's mechanism", ClaimResult("GG6b-mech-B"), mechanism
    yield "A few directions of net.7 carry the patch", ClaimResult("GG6b-shape-A"), shape
    yield "The registered protocol fails on the Large pair", ClaimResult("GG6b-loc-D"), failure


def claims_table(
    summary: pd.DataFrame,
    probes: Mapping[str, Any],
    patches: Mapping[str, PatchResult],
    subspace: SubspaceResult | None,
) -> pd.DataFrame:
    """`probes` has each role's rows. A claim replicates when this run makes the same call."""
    rows = []
    claims = _behaviour_claims(summary), _probe_claims(probes), _patch_claims(patches, subspace)
    for claim, published, ours in chain(*claims):
        same = "yes" if ours.call == published.call else "no"
        rows.append((claim, str(published), str(ours), ours.call if ours == NOT_TESTED else same))
    return pd.DataFrame(rows, columns=["claim", "published", "ours", "replicates"])
