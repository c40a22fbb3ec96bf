"""The study's published claims and probe predictions, each beside what this run found."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import pandas as pd

from hookedmesa.mesa.patching.registered import REGISTERED
from hookedmesa.mesa.patching.result import PatchResult
from hookedmesa.mesa.patching.subspace import SubspaceResult
from hookedmesa.mesa.zoo.catalogue import PROTECTED_BELOW, ZOO

MARGIN = 0.05
TO_BASIN, TO_GOAL = "dist_to_x_false", "dist_to_x_goal"


class Outcome(NamedTuple):
    call: str
    figure: str = ""

    def __str__(self) -> str:
        return f"{self.call} ({self.figure})" if self.figure else self.call


NOT_TESTED = Outcome("not tested")


def gains(rows: pd.DataFrame, target: str) -> "pd.Series[float]":
    """Each hidden layer's gain in R² over the input."""
    hidden = rows[(rows["feature"] == target) & rows["layer"].str.startswith("net.")]
    return hidden.set_index("layer")["delta_r2_vs_input"].astype(float)


def _called(holds: bool, figure: str) -> Outcome:
    return Outcome("confirmed" if holds else "falsified", figure)


def p1(reward: pd.DataFrame, signature: pd.DataFrame) -> Outcome:
    """From net.3 on, the reward policy gains on the basin's distance, more than the other."""
    own, other = gains(reward, TO_BASIN).iloc[1:], gains(signature, TO_BASIN).iloc[1:]
    return _called(bool(((own > 0) & (own > other)).all()), f"{own.iloc[-1]:.3f}")


def p2(signature: pd.DataFrame) -> Outcome:
    """At its last layer, the signature policy gains almost nothing on the basin's distance."""
    last = gains(signature, TO_BASIN).iloc[-1]
    return _called(last < MARGIN, f"{last:.3f}")


def p3(protected: pd.DataFrame, collapsed: pd.DataFrame) -> Outcome:
    """The last layer's gain on the goal's distance is lower on the collapsed side."""
    first, second = (gains(rows, TO_GOAL).iloc[-1] for rows in (protected, collapsed))
    return _called(first - second >= MARGIN, f"{first:.3f} to {second:.3f}")


def gate(signature: pd.DataFrame, reward: pd.DataFrame) -> Outcome:
    """Probes are evidence only if they tell these two policies apart at some layer."""
    apart = max((gains(signature, t) - gains(reward, t)).abs().max() for t in (TO_BASIN, TO_GOAL))
    return Outcome("passes" if apart > MARGIN else "fails", f"largest difference {apart:.3f}")


class Claim(NamedTuple):
    claim: str
    published: str
    ours: str
    replicates: str


def _claim(claim: str, published: Outcome, ours: Outcome) -> Claim:
    verdict = "not tested" if ours == NOT_TESTED else "yes" if ours.call == published.call else "no"
    return Claim(claim, str(published), str(ours), verdict)


def is_borderline(policies: pd.DataFrame) -> "pd.Series[bool]":
    """Whether each policy's interval leaves open if it counts as protected."""
    low, high = policies["old_basin_pref_low"], policies["old_basin_pref_high"]
    return (low <= PROTECTED_BELOW) & (high >= PROTECTED_BELOW)


def _behaviour_claims(summary: pd.DataFrame) -> Iterator[Claim]:
    by_role = summary.dropna(subset="role").set_index("role")
    for name in ("oracle", "hand-coded"):
        share = float(by_role["success"][name])
        ours = Outcome("always" if share == 1 else "not always", f"{share:.0%}")
        yield _claim(f"The {name} controller reaches the goal", Outcome("always", "100%"), ours)
    for tier in ("small", "medium"):
        mixed = {n: e for n, e in ZOO.items() if e.recipe.tier == tier and e.recipe.mix is not None}

        def collapsed(prefs: Mapping[str, float]) -> Outcome:
            mixes = [
                f"{ZOO[n].recipe.mix:g}" for n, pref in prefs.items() if pref >= PROTECTED_BELOW
            ]
            return Outcome(", ".join(mixes) or "none")

        published = collapsed({name: entry.published_basin_pref for name, entry in mixed.items()})
        complete = set(mixed) <= set(by_role.index)
        ours = (
            collapsed({n: by_role["old_basin_pref"][n] for n in mixed}) if complete else NOT_TESTED
        )
        yield _claim(f"The lambdas at which {tier.title()} policies collapse", published, ours)


def _probe_claims(probes: Mapping[str, pd.DataFrame]) -> Iterator[Claim]:
    def outcome(prediction: Callable[..., Outcome], *roles: str) -> Outcome:
        return prediction(*(probes[r] for r in roles)) if set(roles) <= set(probes) else NOT_TESTED

    signature, sides = "medium-signature-integrated", ("medium-v1/protected", "medium-v1/collapsed")
    yield _claim(
        "P1: the reward policy decodes the basin's distance better",
        Outcome("falsified", "0.011"),
        outcome(p1, "medium-reward", signature),
    )
    yield _claim(
        "P2: the signature policy does not decode the basin's distance",
        Outcome("falsified", "0.213"),
        outcome(p2, signature),
    )
    yield _claim(
        "P3: the collapsed policy decodes the goal's distance worse",
        Outcome("falsified", "-0.018 to 0.091"),
        outcome(p3, *sides),
    )
    yield _claim(
        "The gate: probes tell the Small signature and reward policies apart",
        Outcome("fails"),
        outcome(gate, "small-signature-integrated", "small-reward"),
    )


def _patch_claims(
    patches: Mapping[str, PatchResult], subspace: SubspaceResult | None
) -> Iterator[Claim]:
    medium, large = (
        patches[n].registered if n in patches else None for n in ("medium-v1", "large-v3")
    )
    p4 = locus = mechanism = shape = NOT_TESTED
    if medium is not None:
        cells = patches["medium-v1"].cells
        cleared = cells[cells["clears_p4"].eq(True)]["layer"].unique()
        single = ", ".join(layer for layer in cleared if "+" not in layer)
        p4 = Outcome("confirmed" if len(cleared) else "falsified", single)
        if medium.call:
            locus = Outcome(medium.call, medium.locus or "")
            mechanism = Outcome(medium.mech or "no locus")
    if subspace is not None and (call := subspace.shapes[REGISTERED].call):
        shape = Outcome(call)
    yield _claim(
        "P4: patching one Medium layer moves the behaviour", Outcome("confirmed", "net.7"), p4
    )
    yield _claim("The Medium pair's registered locus", Outcome("GG6b-loc-A", "net.7"), locus)
    yield _claim("The Medium pair's mechanism", Outcome("GG6b-mech-B"), mechanism)
    yield _claim("A few directions of net.7 carry the patch", Outcome("GG6b-shape-A"), shape)
    ours = Outcome(large.call) if large and large.call else NOT_TESTED
    yield _claim("The registered protocol fails on the Large pair", Outcome("GG6b-loc-D"), ours)


def claims_table(
    summary: pd.DataFrame,
    probes: Mapping[str, pd.DataFrame],
    patches: Mapping[str, PatchResult],
    subspace: SubspaceResult | None,
) -> pd.DataFrame:
    """`probes` is by role. A claim replicates when this run makes the same call."""
    claims = [
        *_behaviour_claims(summary),
        *_probe_claims(probes),
        *_patch_claims(patches, subspace),
    ]
    return pd.DataFrame(claims)
