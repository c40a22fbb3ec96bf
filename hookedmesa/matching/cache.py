"""Weight matchings, kept on disk because a wide pair's take a while to find."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import pandas as pd

from hookedmesa.analyses.pairs import Pair
from hookedmesa.errors import InputError, reading
from hookedmesa.files import whole_file
from hookedmesa.formats import native
from hookedmesa.matching import weights as matching
from hookedmesa.matching.symmetry import Relabelling, apply_relabelling, blocks
from hookedmesa.matching.weights import Matching, find_matchings
from hookedmesa.policy.hooked_policy import HookedMesaPolicy


def cache_folder() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("HOOKEDMESA_CACHE") or shared / "hookedmesa")


def _encode(matchings: list[Matching]) -> bytes:
    tensors = {
        f"{number}.{index}.{part}": values
        for number, found in enumerate(matchings)
        for index, layer in enumerate(found.layers)
        for part, values in vars(layer).items()
    }
    content = native.encode("matching", tensors, {"similarity": [m.similarity for m in matchings]})
    return hashlib.sha256(content).digest() + content


def _decode(stored: bytes) -> list[Matching]:
    if hashlib.sha256(stored[32:]).digest() != stored[:32]:
        raise InputError("its checksum is wrong.")
    tensors, fields = native.decode("matching", stored[32:])

    def layer(key: str) -> Relabelling:
        return Relabelling(tensors[f"{key}.order"], tensors[f"{key}.factor"])

    return [
        Matching([layer(f"{number}.{index}") for index in range(len(similarity))], similarity)
        for number, similarity in enumerate(fields["similarity"])
    ]


def matchings_of(pair: Pair) -> list[Matching]:
    """Relabellings of the collapsed side toward the protected one, best first."""
    sides = f"{pair.protected.fingerprint()} {pair.collapsed.fingerprint()}".encode()
    # With the search's own source in the key, no result of another version of it is reused.
    sources = sorted(Path(matching.__file__).parent.glob("*.py"))
    key = hashlib.sha256(sides + b"".join(map(Path.read_bytes, sources))).hexdigest()
    path = cache_folder() / "matchings" / key
    # The cache only saves time: a missing, damaged or read-only one must not stop a run.
    with suppress(InputError, OSError), reading(path, "a matching"):
        return _decode(path.read_bytes())
    found = find_matchings(pair.protected, pair.collapsed)
    with suppress(OSError), whole_file(path) as staging:
        staging.write_bytes(_encode(found))
    return found


def match(policy: HookedMesaPolicy, to: HookedMesaPolicy) -> HookedMesaPolicy:
    """A copy of `policy` that acts the same, with its units relabelled to line up with `to`'s."""
    return apply_relabelling(policy, matchings_of(Pair.of(to, policy))[0].layers)


def matching_table(policy: HookedMesaPolicy, matchings: list[Matching]) -> pd.DataFrame:
    site_after = dict(zip(policy.structure.pre, policy.structure.post, strict=True))
    rows = [
        {
            "matching": number,
            "layer": site_after.get(block.name, block.name),
            "symmetry": block.symmetry,
            "similarity": similarity,
            "same_as_best": float((layer.order == best.order).double().mean()),
        }
        for number, found in enumerate(matchings, start=1)
        for block, similarity, layer, best in zip(
            blocks(policy)[:-1], found.similarity, found.layers, matchings[0].layers, strict=True
        )
    ]
    return pd.DataFrame(rows)
