"""Telling policies of one name apart. It imports no torch, so saved runs open quickly."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hookedmesa.policy.controllers import Controller
    from hookedmesa.policy.hooked_policy import HookedMesaPolicy


def distinct(names: Sequence[str]) -> list[str]:
    """`names`, numbered where they repeat."""
    folded = [name.strip().casefold() for name in names]
    return [f"{n} ({i + 1})" if folded.count(folded[i]) > 1 else n for i, n in enumerate(names)]


def _by_path(name: str, sources: Sequence[str]) -> dict[str, str]:
    """A label for each of several files, from the nearest parts of their paths that differ."""
    paths = [Path(source).absolute().parts[::-1] for source in sources]
    labels: list[list[str]] = [[] for _ in sources]
    for depth in range(max(map(len, paths))):
        parts = [path[depth] if depth < len(path) else "" for path in paths]
        before = [tuple(label) for label in labels]
        if len(set(zip(before, parts, strict=True))) > len(set(before)):
            labels = [[part, *label] for part, label in zip(parts, labels, strict=True)]
    # A folder's number alone, such as a seed's, would not read as a name.
    if not all(any(map(str.isalpha, "".join(label))) for label in labels):
        labels = [[*label, name] for label in labels]
    return {source: Path(*label).as_posix() for source, label in zip(sources, labels, strict=True)}


def told_apart(names: Sequence[str], sources: Sequence[str | None]) -> list[str]:
    """Files of one name go by the folders in which they differ. The rest keep their names."""
    files: dict[str, dict[str, None]] = {}
    for name, source in zip(names, sources, strict=True):
        if source and Path(source).name.startswith(name):
            files.setdefault(name, {})[source] = None
    labels = {name: _by_path(name, list(own)) for name, own in files.items() if len(own) > 1}
    return [labels.get(n, {}).get(s or "", n) for n, s in zip(names, sources, strict=True)]


def name_apart(policies: Sequence["HookedMesaPolicy | Controller"]) -> None:
    """Give the names of `told_apart` to an analysis's own copies."""
    names = told_apart([p.info.name for p in policies], [p.info.source for p in policies])
    for policy, name in zip(policies, names, strict=True):
        policy.info = replace(policy.info, name=name)
