"""From options' text to the API's arguments."""

import os
import re

from hookedmesa.errors import InputError

MAX_LISTED = 10_000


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


def job_count(jobs: int | None) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, 16) if jobs is None else jobs
