"""How much a candidate explains, for how little. It orders candidates, and confirms none."""

import math

# What a finding must carry in both directions for the gap to count as localized.
CARRIES = 0.7
# To hand over more, in either direction, is to swap the two policies, which explains nothing.
LARGEST_SHARE = 0.9


def _capped(score: float) -> float:
    return min(score, 1.0) + 0.05 * min(max(score - 1, 0.0), 1.0)


def hand_over_merit(rescue: float, breaking: float, share: float) -> float:
    """The score's excess over the share, which is about what handing over at random scores.

    The weaker direction counts most, since any disturbance can supply one of them.
    """
    weaker, stronger = sorted(map(_capped, (rescue, breaking)))
    excess = (0.7 * weaker + 0.3 * stronger - share) / math.sqrt(max(1 - share, 0.15))
    return min(excess, 1.5 * weaker)


def reliance_merit(better_loss: float, worse_loss: float) -> float:
    """Highest where one policy loses as much as the gap, and the other nothing."""
    difference = abs(better_loss - worse_loss)
    contrast = difference / (abs(better_loss) + abs(worse_loss) + 1e-9)
    return min(difference, 1.0) * contrast**2
