"""Limits on the memory and time that reading a graph, and then running it, can take."""

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from hookedmesa.errors import MAX_FILE_BYTES, InputError

MAX_STEPS = 300_000
MAX_NODES = 10_000
MAX_ROW_VALUES = 2**24
MAX_CONSTANT_VALUES = MAX_FILE_BYTES // 4
MAX_PRODUCTS = 2**34
# Looking at a node takes about as long as this many multiplications.
LOOKUP_COST = 2000


@dataclass
class Budget:
    """What one file has used. Steps and products add up over all the passes through it."""

    steps: int = 0
    products: int = 0
    row_values: int = 0
    constant_values: int = 0
    known: dict[Hashable, Any] = field(default_factory=dict)


_budget: ContextVar[Budget] = ContextVar("graph_budget")


@contextmanager
def within_limits() -> Iterator[None]:
    token = _budget.set(Budget())
    try:
        yield
    finally:
        _budget.reset(token)


def start_pass() -> None:
    budget = _budget.get()
    _budget.set(Budget(budget.steps, budget.products))


def known_nodes() -> dict[Hashable, Any]:
    """Those of this pass, by what they compute."""
    return _budget.get().known


def spend(steps: int = 1, rows: int = 0, constants: int = 0, products: int = 0) -> None:
    """Call it before the work that it counts."""
    if min(steps, rows, constants, products) < 0:
        raise ValueError("a size is negative")
    budget = _budget.get()
    budget.steps += steps
    budget.row_values += rows
    budget.constant_values += constants
    budget.products += products + 16 * (rows + constants)
    for used, limit, what in (
        (budget.steps, MAX_STEPS, "steps to read"),
        (len(budget.known), MAX_NODES, "operations"),
        (budget.row_values, MAX_ROW_VALUES, "numbers for each observation"),
        (budget.constant_values, MAX_CONSTANT_VALUES, "constant numbers"),
        (budget.products, MAX_PRODUCTS, "multiplications"),
    ):
        if used > limit:
            raise InputError(f"it takes more than the limit of {limit:,} {what}.")


def size_of(shape: Sequence[int]) -> int:
    """An empty axis counts as 1, so that it cannot hide huge ones."""
    if len(shape) > 16 or not all(type(length) is int and length >= 0 for length in shape):
        raise ValueError("a shape is not a short list of lengths")
    return math.prod(max(length, 1) for length in shape)
