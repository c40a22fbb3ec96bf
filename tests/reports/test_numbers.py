"""A number that is not zero is never shown as zero, and none takes seven digits."""

import math
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hookedmesa.analyses.rules import Thresholds
from hookedmesa.reports.document import (
    amounts,
    number,
    percent,
    share_with_interval,
    with_interval,
)


def row(value, low, high):
    return {"effect": value, "effect_low": low, "effect_high": high}


@settings(max_examples=300)
@given(st.floats(-11, 15), st.sampled_from([-1, 1]), st.integers(1, 4), st.floats(1e-9, 0.9))
def test_a_real_value_shows_on_any_scale(power, sign, digits, spread):
    value = sign * 10**power
    clear = row(value, *sorted([value * (1 - spread), value * (1 + spread)]))
    texts = [
        *(number(value, digits), percent(value), *amounts(value, clear["effect_low"])),
        with_interval(clear, "effect", digits),
    ]
    for text in texts:
        found = re.findall(r"(-?[\d,.]*\d)(e[-+]\d+)?", text)
        assert found and all(sign * float(each.replace(",", "")) > 0 for each, _ in found), text
        assert all(len(re.sub(r"\D", "", each).lstrip("0")) <= 6 for each, _ in found), text


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        (number(0.00032, 3), "0.00032"),
        (number(-3.2e-7, 3), "-3.2e-07"),
        (number(1e-17), "0.00"),
        (number(0.05), "0.05"),
        (number(-1234567.8), "-1.23e+06"),
        (number(math.inf), "-"),
        (percent(math.nan), "-"),
        (percent(0.0003), "0.03%"),
        (percent(511 / 512), "99.8%"),
        (percent(1 - 1e-7), "100%"),
        (share_with_interval({"s": 1 / 512, "s_low": 0, "s_high": 0.011}, "s"), "0.2% [0, 1]"),
        (with_interval(row(0, 0, 0), "effect", 3), "0.000 [0.000, 0.000]"),
        (with_interval(row(0.001, -0.3, 0.3), "effect"), "0.00 [-0.30, 0.30]"),
        (with_interval(row(150, 0.2, 300), "effect"), "150 [0.20, 300]"),
        (with_interval(row(0.5, None, math.inf), "effect"), "0.50"),
        (amounts(-144.2, -162.4, 1234), ["-144", "-162", "1,230"]),
        (amounts(200.01, 200.02), ["200.01", "200.02"]),
        (amounts(0.99999991, 0.99999992), ["1", "1"]),
    ],
)
def test_how_they_read(shown, expected):
    assert shown == expected


def test_a_threshold_near_the_end_of_its_range_is_short_too():
    cosines = np.cos(np.r_[np.linspace(0.005, 0.0317, 900), np.linspace(0.1, 3, 100)])
    clause = Thresholds(cosines[:, None]).at_quantile(0, 0.5)
    assert len(str(clause.threshold)) <= len("0.9998")
    assert 0.4 < np.mean(cosines < clause.threshold) < 0.6
