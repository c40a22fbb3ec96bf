"""From options' text to the API's arguments."""

import os
import re
from pathlib import Path
from typing import Any

import hookedmesa
from hookedmesa.errors import InputError

MAX_LISTED = 10_000
# The normalisers, activations and heads given for some files.
FileOptions = tuple[list[str] | None, list[str] | None, list[str] | None]


def names(text: str | None) -> list[str] | None:
    return None if text is None else [part.strip() for part in text.split(",")]


def integers(text: str | None, option: str) -> list[int] | None:
    """`1,3-5` gives 1, 3, 4 and 5."""
    if text is None:
        return None
    numbers: list[int] = []
    for part in text.split(","):
        span = re.fullmatch(r"\s*(\d{1,9})(?:-(\d{1,9}))?\s*", part)
        listed = range(int(span[1]), int(span[2] or span[1]) + 1) if span else range(0)
        if not listed:
            raise InputError(
                f"{option} takes whole numbers and ranges such as 1,3-5, not {part!r}."
            )
        if len(numbers) + len(listed) > MAX_LISTED:
            raise InputError(f"{option} lists more than the limit of {MAX_LISTED:,} numbers.")
        numbers += listed
    return numbers


def unit_sets(text: str | None) -> list[int | list[int]] | None:
    """`1,4-6,7+9` gives 1, 4, 5 and 6 alone, then 7 and 9 together."""
    if text is None:
        return None
    entries: list[int | list[int]] = []
    for part in text.split(","):
        units = integers(part.replace("+", ","), "--units") or []
        entries += [units] if "+" in part else units
    return entries


def floats(text: str, option: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"{option} takes numbers such as -1,0,0.5, not {text!r}.") from None


def environment(env: str | None, max_steps: int | None) -> Any:
    if max_steps is None:
        return env
    from hookedmesa.envs.resolve import FIELD_NAMES

    if env is None or env in FIELD_NAMES:
        raise InputError("--max-steps goes with --env; the shadow field always ends at step 200.")
    return hookedmesa.GymEnvironment(env, max_steps=max_steps)


def job_count(jobs: int | None) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, 16) if jobs is None else jobs


def policy(
    source: str, normalizer: str | None, activation: str | None, head: str | None, prefix: str = ""
) -> Any:
    """A policy or a controller. Errors name the options with `prefix`, as the user types them."""
    from hookedmesa.formats.sources import load_agent

    try:
        return load_agent(source, normalizer=normalizer, activation=activation, head=head)
    except InputError as error:
        raise InputError(
            re.sub(r"--(?=normalizer|activation|head)", f"--{prefix}", str(error))
        ) from None


def policies(sources: list[str], given: FileOptions, prefix: str = "") -> list[Any]:
    """One activation or head serves every file, but statistics belong to a single policy."""
    columns: list[Any] = []
    for option, values in zip(("normalizer", "activation", "head"), given, strict=True):
        if values and len(values) == 1 and (option != "normalizer" or values == ["none"]):
            values = values * len(sources)
        if values and len(values) != len(sources):
            raise InputError(f"Give --{prefix}{option} once for each of the {len(sources)} files.")
        columns.append(values or [None] * len(sources))
    return [
        policy(source, n, a, h, prefix) for source, n, a, h in zip(sources, *columns, strict=True)
    ]


def pairs(
    bundled: list[str] | None,
    root: Path | None,
    protected: tuple[list[str] | None, FileOptions],
    collapsed: tuple[list[str] | None, FileOptions],
    side_names: str | None,
) -> list[Any]:
    first, second = protected[0] or [], collapsed[0] or []
    if len(first) != len(second) or not (bundled or first):
        raise InputError("Pass --pair NAME, or --protected FILE with --collapsed FILE.")
    if root is not None and not bundled:
        raise InputError("--root goes with --pair.")
    if not first and (side_names or any((*protected[1], *collapsed[1]))):
        raise InputError(
            "--names and the options for reading files go with --protected and --collapsed."
        )
    labels: Any = names(side_names)
    if labels is not None and (len(set(labels)) != 2 or len(labels) != 2 or not all(labels)):
        raise InputError("--names takes two different names, such as before,after.")
    from hookedmesa.analyses.pairs import Pair, load_pair

    named = [load_pair(name, root) for name in bundled or []]
    sides = (
        policies(first, protected[1], "protected-"),
        policies(second, collapsed[1], "collapsed-"),
    )
    return named + [Pair.of(a, b, labels and tuple(labels)) for a, b in zip(*sides, strict=True)]
