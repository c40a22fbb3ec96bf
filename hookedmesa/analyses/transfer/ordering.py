"""Which channel and which action of the second place is which of the first, and with what sign.

Under random actions, each channel and action has its own pattern of correlations with the others,
whatever its units. The order that makes the two places' patterns agree is found by repeated
assignment. A robot's symmetry may allow several, of which the one that moves fewest is taken.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.optimize import linear_sum_assignment

from hookedmesa.analyses.transfer.places import Responses, standardised, unexplained

# In squared correlations: what it must gain to move or flip one, and the weight of its own sizes.
COST_OF_A_CHANGE, WEIGHT_OF_SIZES, WEIGHT_OF_A_START = 0.1, 0.15, 3.0
ROUNDS, RESTARTS, MOST_RESTARTED, FORBIDDEN = 12, 42, 200, 1e6
Square = Float[np.ndarray, "node node"]


class Map(NamedTuple):
    """The first place's value `i` is `gain[i] * value[order[i]] + offset[i]` of the second's."""

    order: Int[np.ndarray, " value"]
    gain: Float[np.ndarray, " value"]
    offset: Float[np.ndarray, " value"]

    @classmethod
    def identity(cls, size: int) -> Self:
        return cls(np.arange(size), np.ones(size), np.zeros(size))

    def __call__(self, values: Float[np.ndarray, "*row value"]) -> Float[np.ndarray, "*row value"]:
        return np.asarray(values[..., self.order] * self.gain + self.offset)

    def inverse(self) -> "Map":
        back = self.order.argsort()
        return Map(back, 1 / self.gain[back], -self.offset[back] / self.gain[back])

    def after(self, other: "Map") -> "Map":
        return Map(other.order[self.order], self.gain * other.gain[self.order], self(other.offset))

    def only(self, values: Sequence[int]) -> "Map":
        chosen = np.isin(np.arange(len(self.order)), values)
        parts = zip(self, Map.identity(len(chosen)), strict=True)
        return Map(*(np.where(chosen, own, plain) for own, plain in parts))

    @property
    def changed(self) -> list[int]:
        moved = self.order != np.arange(len(self.order))
        return np.flatnonzero(moved | (self.gain != 1) | (self.offset != 0)).tolist()

    def cycles(self) -> list[list[int]]:
        """The smallest sets of changed values that take only one another's places."""
        found: list[list[int]] = []
        for first in self.changed:
            if not any(first in cycle for cycle in found):
                found.append([first])
                while (following := int(self.order[found[-1][-1]])) != first:
                    found[-1].append(following)
        return found


def start_matches(first: Responses, second: Responses) -> Float[np.ndarray, "channel channel"]:
    """1 or -1 where two channels are in step from seed to seed, as if both had the same start."""
    together = standardised(first.starts).T @ standardised(second.starts) / len(first.seen)
    return np.where(np.abs(together) > 1 - 1e-6, np.sign(together), 0.0)


def _patterns(own: Responses) -> Float[np.ndarray, "3 node node"]:
    """The nodes are the channels, the actions, time, and the reward. That tells forward from
    sideways in a robot that is the same both ways."""
    actions = own.acted[own.alive]
    fixed = np.column_stack([own.alive.nonzero()[1], own.rewards[own.alive]])
    states = standardised(np.hstack([own.before, actions, fixed]))
    moves = standardised(np.hstack([own.moves, 0 * actions, 0 * fixed]))
    surprises = unexplained(moves[:, : own.seen.shape[2]], own.before)
    # Where the state tells all, what is left is rounding.
    surprises = surprises / np.sqrt(surprises.var(axis=0) + 1e-4)
    surprises = np.hstack([surprises, standardised(actions), 0 * fixed])
    found = np.array([states.T @ states, moves.T @ states, surprises.T @ surprises]) / len(states)
    # Chance must not decide between mirror images. Actions are new at each step, and states not.
    is_action = np.pad(np.ones(actions.shape[1], bool), (own.seen.shape[2], 2))
    chance = 2 / np.sqrt(np.where(is_action[:, None] | is_action, len(states), len(own.seen)))
    return np.asarray(np.sign(found) * np.maximum(np.abs(found) - chance, 0))


def _size_costs(first: Responses, second: Responses) -> Float[np.ndarray, "2 channel channel"]:
    """For each sign. Each term is bounded, since any of them may be the very mistake."""
    starts = first.starts, second.starts
    floor, costs = 1e-6, np.zeros((2, starts[0].shape[1], starts[0].shape[1]))
    for a, b in ((first.before, second.before), (first.moves, second.moves), starts):
        sizes = np.log(a.std(axis=0) + floor)[:, None] - np.log(b.std(axis=0) + floor)
        costs += np.minimum(sizes**2, 1)
    spread = first.before.std(axis=0)[:, None] + floor
    for own, sign in zip(costs, (1, -1), strict=True):
        apart = starts[0].mean(axis=0)[:, None] - sign * starts[1].mean(axis=0)
        own += 2 * np.minimum((apart / spread) ** 2, 1)
    return WEIGHT_OF_SIZES * costs


class _Matcher:
    """Nodes change places only within their `groups`, and only the first `signed` may flip."""

    def __init__(self, first: Responses, second: Responses, groups: list[str], signed: int) -> None:
        channels, self.size = first.seen.shape[2], len(groups)
        self.a, self.b, eye = _patterns(first), _patterns(second), np.eye(self.size)
        own_a, own_b = (np.einsum("kii->ki", each).copy() for each in (self.a, self.b))
        self.a, self.b = self.a * (1 - eye), self.b * (1 - eye)
        # By sign, the cost of taking a node of the second place for one of the first.
        self.costs = np.square(own_a[:, :, None] - own_b[:, None]).sum(axis=0) + COST_OF_A_CHANGE
        self.costs = np.array([self.costs, self.costs + COST_OF_A_CHANGE]) - COST_OF_A_CHANGE * eye
        same = start_matches(first, second) == np.array([1, -1])[:, None, None]
        self.costs[:, :channels, :channels] += _size_costs(first, second) - WEIGHT_OF_A_START * same
        kinds = np.array(groups)
        is_free = (kinds[:, None] == kinds) & (kinds != "")
        self.costs[0][~is_free & (eye == 0)] = FORBIDDEN
        self.costs[1][~is_free | (np.arange(self.size) >= signed)] = FORBIDDEN

    def cost(self, choice: Square) -> float:
        """`choice` has one 1 or -1 in each row and column."""
        order, signs = np.abs(choice).argmax(axis=1), choice.sum(axis=1)
        misses = np.square(self.a - self.b[:, order][:, :, order] * np.outer(signs, signs)).sum()
        return float(misses + self.costs[(signs < 0).astype(int), range(self.size), order].sum())

    def misfit(self, choice: Square) -> float:
        """The cost, less that of making changes."""
        changes = (choice.diagonal() == 0).sum() + (choice < 0).sum()
        return float(self.cost(choice) - COST_OF_A_CHANGE * changes)

    def assigned(self, others: Square, is_free: bool, may_flip: bool) -> Square:
        """The best choice for each node, if its neighbours are as `others` has them."""
        turned = self.a.transpose(0, 2, 1) @ others @ self.b
        fit = 2 * (self.a @ others @ self.b.transpose(0, 2, 1) + turned).sum(axis=0)
        costs = self.costs - np.array([fit, -fit])
        if not may_flip:
            costs[1] = FORBIDDEN
        if is_free:
            costs[0] += 0.95 * COST_OF_A_CHANGE * np.eye(self.size)
        rows, columns = linear_sum_assignment(costs.min(axis=0))
        choice = np.zeros_like(others)
        choice[rows, columns] = 1 - 2 * costs.argmin(axis=0)[rows, columns]
        return choice

    def settled(self, trusted: Bool[np.ndarray, " node"], may_flip: bool) -> Square:
        """At first a change costs nothing, or the nearest mirror image would always win."""
        belief, choices = np.diag(trusted.astype(float)), []
        for number in range(ROUNDS):
            choices.append(self.assigned(belief, number < ROUNDS // 2, may_flip))
            belief = 0.7 * belief + 0.3 * choices[-1]
        return min(choices[ROUNDS // 3 :], key=self.cost)

    def polished(self, choice: Square) -> Square:
        """With whatever puts a cycle back, flips it, or flips one node, while that helps."""
        while True:
            order, eye, options = np.abs(choice).argmax(axis=1), np.eye(self.size), [choice]
            cycles = Map(order, choice.sum(axis=1), np.zeros(self.size)).cycles()
            for nodes in [*cycles, *([n] for n in range(self.size) if self.a[:, n].any())]:
                chosen = eye[nodes].sum(axis=0)[:, None] > 0
                options.append(np.where(chosen, -choice, choice))
                options += [np.where(chosen, eye, choice)] if nodes in cycles else []
            if (best := min(options, key=self.cost)) is choice:
                return choice
            choice = best


def ordered(
    first: Responses, second: Responses, sites: Sequence[str], actions: str
) -> tuple[Map, Map]:
    """For the channels and for the actions, with gains of 1 or -1.

    Args:
        sites: Channels change places only within a site.
        actions: `numbers` may be flipped too, `choices` only reordered, and `fixed` ones neither.
    """
    channels, count = len(sites), first.acted.shape[2]
    groups = [*sites, *["" if actions == "fixed" else "action"] * count, "", ""]
    matcher = _Matcher(first, second, groups, channels + count * (actions == "numbers"))
    nodes, random = np.arange(len(groups)), np.random.default_rng(0)
    # It begins by trusting everything, the actions, the channels, or some run of the nodes.
    starts = [nodes >= 0, nodes >= channels, nodes < channels]
    live = np.flatnonzero(matcher.a.any(axis=(0, 1)))
    for length in np.resize((0, 1, 2, 4, 8, 16), RESTARTS if len(nodes) <= MOST_RESTARTED else 6):
        starts.append(np.isin(nodes, np.roll(live, random.integers(len(live) + 1))[:length]))
    found: list[Square] = []
    for may_flip in (True, False):
        settled = (matcher.settled(each | (nodes >= channels + count), may_flip) for each in starts)
        distinct = {each.tobytes(): each for each in (np.eye(len(nodes)), *settled)}
        found += map(matcher.polished, sorted(distinct.values(), key=matcher.cost)[:3])
    # Of those that fit as well as the cheapest, one sort of mistake is likelier than two.
    level = matcher.misfit(min(found, key=matcher.cost)) + COST_OF_A_CHANGE
    fitting = [each for each in found if matcher.misfit(each) <= level]
    plain = [each for each in fitting if each.min() >= 0 or each.diagonal().all()]
    best = min(plain or fitting, key=matcher.cost)
    order, signs = np.abs(best).argmax(axis=1), best.sum(axis=1)
    for_actions = Map(order[channels:-2] - channels, signs[channels:-2], np.zeros(count))
    return Map(order[:channels], signs[:channels], np.zeros(channels)), for_actions
