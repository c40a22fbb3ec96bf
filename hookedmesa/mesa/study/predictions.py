"""The study's probe predictions, P1 to P3, and its gate. Each takes policies' probe rows."""

from typing import NamedTuple

import pandas as pd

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
