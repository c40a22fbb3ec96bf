"""Matchings of two policies' units, kept on disk because a wide pair's take a while to find."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from hookedmesa.errors import InputError, reading
from hookedmesa.files import whole_file
from hookedmesa.formats import container
from hookedmesa.matching.lineage import require_same_layout, shared_lineage
from hookedmesa.matching.symmetry import Relabelling, apply_relabelling, can_relabel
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
    fields = {"similarity": [found.similarity for found in matchings]}
    content = container.encode("matching", 1, tensors, fields)
    return hashlib.sha256(content).digest() + content


def _decode(stored: bytes) -> list[Matching]:
    if hashlib.sha256(stored[32:]).digest() != stored[:32]:
        raise InputError("its checksum is wrong.")
    tensors, fields = container.decode("matching", 1, stored[32:])

    def layer(key: str) -> Relabelling:
        return Relabelling(tensors[f"{key}.order"], tensors[f"{key}.factor"])

    return [
        Matching([layer(f"{number}.{index}") for index in range(len(similarity))], similarity)
        for number, similarity in enumerate(fields["similarity"])
    ]


def matchings_of(target: HookedMesaPolicy, source: HookedMesaPolicy) -> list[Matching]:
    """Relabellings of `source` toward `target`, best first.

    Networks that cannot be relabelled must be of one lineage, and then get one with no layers.
    """
    require_same_layout(target, source, (target.info.name, source.info.name))
    if not (can_relabel(target) and can_relabel(source)):
        return [Matching([], list(shared_lineage(target, source).values()))]
    sides = f"{target.fingerprint()} {source.fingerprint()}".encode()
    # With the search's own source in the key, no result of another version of it is reused.
    sources = sorted(Path(__file__).parent.glob("*.py"))
    key = hashlib.sha256(sides + b"".join(map(Path.read_bytes, sources))).hexdigest()
    path = cache_folder() / "matchings" / key
    # The cache only saves time: a missing, damaged or read-only one must not stop a run.
    with suppress(InputError, OSError), reading(path, "a matching"):
        return _decode(path.read_bytes())
    found = find_matchings(target, source)
    with suppress(OSError), whole_file(path) as staging:
        staging.write_bytes(_encode(found))
    return found


def match(policy: HookedMesaPolicy, to: HookedMesaPolicy) -> HookedMesaPolicy:
    """A copy of `policy` that acts the same, with its units lined up with those of `to`.

    Args:
        policy: An MLP, whose units are reordered; or any other network of one lineage with `to`.
        to: A policy of the same shape.
    """
    return apply_relabelling(policy, matchings_of(to, policy)[0].layers)
