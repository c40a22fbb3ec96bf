"""The study's published claims, each beside what this run found."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import pandas as pd

from hookedmesa.analyses.patch.result import PatchResult
from hookedmesa.analyses.subspace.result import SubspaceResult
from hookedmesa.mesa.study import predictions
from hookedmesa.mesa.study.predictions import NOT_TESTED, Outcome
from hookedmesa.mesa.zoo.catalogue import PROTECTED_BELOW, ZOO
from hookedmesa.stats.patching import REGISTERED

# By subspace: variance captured, and the median patch success of rescue and of break.
PUBLISHED_SUBSPACES = {
    ("pca", 1): (0.388, 0.006, 0.008),
    ("pca", 3): (0.879, 0.881, 0.509),
    ("pca", 5): (0.974, 0.922, 0.830),
    ("pca", 10): (0.996, 0.960, 0.851),
    ("components 2 3 4 5", 4): (None, 0.291, 0.121),
}
# By layer: the ratios of means of rescue and of break.
PUBLISHED_RATIOS = {
    "medium-v1": {
        "net.1": (0.219, -0.885),
        "net.3": (-0.237, 0.005),
        "net.5": (0.429, 0.625),
        "net.7": (0.899, 0.854),
    },
    "large-v3": {
        "net.1": (-1.043, 1.983),
        "net.3": (-1.106, 2.070),
        "net.5": (-1.076, 1.924),
        "net.7": (-1.004, 2.103),
        "net.9": (-1.056, 2.103),
    },
}


class Claim(NamedTuple):
    claim: str
    published: str
    ours: str
    replicates: str


def _claim(claim: str, published: Outcome, ours: Outcome) -> Claim:
    verdict = "not tested" if ours == NOT_TESTED else "yes" if ours.call == published.call else "no"
    return Claim(claim, str(published), str(ours), verdict)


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
        outcome(predictions.p1, "medium-reward", signature),
    )
    yield _claim(
        "P2: the signature policy does not decode the basin's distance",
        Outcome("falsified", "0.213"),
        outcome(predictions.p2, signature),
    )
    yield _claim(
        "P3: the collapsed policy decodes the goal's distance worse",
        Outcome("falsified", "-0.018 to 0.091"),
        outcome(predictions.p3, *sides),
    )
    yield _claim(
        "The gate: probes tell the Small signature and reward policies apart",
        Outcome("fails"),
        outcome(predictions.gate, "small-signature-integrated", "small-reward"),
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
