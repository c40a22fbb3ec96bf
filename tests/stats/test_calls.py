import pytest

from hookedmesa.mesa.patching.registered import registered_verdict, shape_call
from hookedmesa.stats.audited import audited_verdict
from hookedmesa.stats.patching import DIRECTIONS, Actions, Baseline, Cell, Rules, Success, Summary

LAYERS = ["net.1", "net.3", "net.5"]
RULES = Rules("pref", "health", (0.0, 1.0), LAYERS)
BASELINES = {"pref": Baseline(0, 5, True), "health": Baseline(0.9, 0.7, True)}
WRECKED = {"health": 0.05}


def cell(ratio, health=0.8, second=None, likeness=None, detour=1.0, mean=None):
    successes = {
        "pref": Success(ratio if mean is None else mean, ratio, ratio, 0),
        "health": Success(ratio, ratio, ratio if second is None else second, health),
    }
    return successes, Actions(ratio if likeness is None else likeness, detour)


def summary(by_protocol, baselines=BASELINES, layers=LAYERS):
    """From each protocol's rescue and break profiles, as ratios or as `cell`s."""
    cells = {
        Cell(protocol, layer, direction): value if isinstance(value, tuple) else cell(value)
        for protocol, profiles in by_protocol.items()
        for direction, profile in zip(DIRECTIONS, profiles, strict=True)
        for layer, value in zip(layers, profile, strict=True)
    }
    return Summary(baselines, *({key: value[i] for key, value in cells.items()} for i in (0, 1)))


@pytest.mark.parametrize(
    ("rescue", "breaking", "expected"),
    [
        ([0, 0.3, 0.9], [0, 0.3, 0.9], ("GG6b-loc-A", "net.5", "GG6b-mech-B")),
        ([0, 0.9, 0.9], [0, 0.3, 0.9], ("GG6b-loc-B", "net.3", "GG6b-mech-A")),
        ([0, 0.3, 0.3], [0.9, 0.3, 0.3], ("GG6b-loc-B", "net.1", "GG6b-mech-C")),
        ([0, 0, 0.85], [0, 0, 1.2], ("GG6b-loc-A", "net.5", "inconclusive")),
        ([0, 0.3, 0.6], [0, 0.3, 0.6], ("GG6b-loc-C", None, None)),
        ([0, 0, 0.9], [0, 0, cell(0.9, **WRECKED)], ("GG6b-loc-C", None, None)),
        ([0, cell(0.9, **WRECKED), 0], [cell(0.1, mean=3), 0, 0], ("GG6b-loc-D", None, None)),
    ],
)
def test_each_registered_call(rescue, breaking, expected):
    verdict = registered_verdict(summary({"registered": (rescue, breaking)}), RULES)
    assert (verdict.call, verdict.locus, verdict.mech) == expected


def test_the_minimal_patch():
    def verdict(rescue, breaking, layers=LAYERS):
        return registered_verdict(summary({"registered": (rescue, breaking)}, layers=layers), RULES)

    assert verdict([0, 0.4, 0.5], [0, 0, 0]).minimal_patch == "distributed"
    assert verdict([0, 0.4, 0.6], [0, 0, 0]).minimal_patch is None
    pair = verdict([0, 0, 0, 0.9], [0, 0, 0, 0.4], [*LAYERS, "net.1+net.3"])
    assert (pair.minimal_patch, pair.asymmetric, pair.locus) == ("net.1+net.3", True, None)


@pytest.mark.parametrize(
    ("layers", "call"), [(["net.5"], None), (["net.3"], None), (["net.1"], "GG6b-loc-B")]
)
def test_a_layer_left_out_could_be_the_locus(layers, call):
    assert (
        registered_verdict(summary({"registered": ([0.9], [0.9])}, layers=layers), RULES).call
        == call
    )


def test_no_gap_gets_no_call():
    profiles = ([1, 1, 1], [1, 1, 1])
    same = summary(
        {"registered": profiles, "audited": profiles}, BASELINES | {"pref": Baseline(0, 0, False)}
    )
    assert registered_verdict(same, RULES).withheld == "no-gap"
    assert (audited_verdict(same, RULES).call, audited_verdict(same, RULES).locus) == (
        "no-gap",
        None,
    )


BROKEN = cell(0.5, detour=4)


@pytest.mark.parametrize(
    ("rescue", "breaking", "expected"),
    [
        ([1, 1, 1], [1, 1, 1], ("localized", "net.1")),
        ([0, 1, 1], [0.1, 1, 1], ("localized", "net.3")),
        ([0, 0, 0], [0, 0, 0], ("localized", "head")),
        ([0, 0.5, 1], [0, 1, 1], ("distributed", "net.5")),
        ([1, 0.5, 1], [1, 1, 1], ("distributed", "net.5")),
        ([0, 0.5, 0.5], [0, 0.4, 0.6], ("distributed", "head")),
        ([0, 0, 1], [0, 0, 2.4], ("not-comparable", None)),
        ([0, 0, cell(0.94, second=0.1)], [0, 0, 1], ("not-comparable", None)),
        ([0, 0, cell(0.94, likeness=0.5)], [0, 0, 1], ("not-comparable", None)),
        ([0, 0, 0.99], [0, 0, 0.75], ("not-comparable", None)),
        ([0, 0, cell(0.9, likeness=0.6)], [0, 0, 0.4], ("distributed", "head")),
        ([cell(0.9, likeness=0.45), 1, 1], [1, 1, 1], ("not-comparable", None)),
        ([cell(0.9, likeness=0.65), 1, 1], [1, 1, 1], ("localized", "net.1")),
        ([0, 0, 0], [1, 1, 1], ("not-comparable", None)),
        ([BROKEN, BROKEN, 1], [BROKEN, BROKEN, 1], ("not-comparable", None)),
    ],
)
def test_each_audited_call(rescue, breaking, expected):
    verdict = audited_verdict(summary({"audited": (rescue, breaking)}), RULES)
    assert (verdict.call, verdict.locus) == expected


def test_where_only_the_start_is_hidden_the_end_is_still_told():
    early, late, whole = ([BROKEN, 1, 1],) * 2, ([BROKEN, BROKEN, 1],) * 2, ([BROKEN] * 3,) * 2
    for rival, complete_by in ((early, "net.3"), (late, "net.5"), (whole, None)):
        verdict = audited_verdict(summary({"audited": early, "audited-2": rival}), RULES)
        assert (verdict.locus, verdict.complete_by) == (None, complete_by)


def test_a_readout_without_a_gap_has_no_say():
    profile = [0, cell(1, second=-7), cell(1, second=30)]
    baselines = BASELINES | {"health": Baseline(0.9, 0.9, False)}
    assert (
        audited_verdict(summary({"audited": (profile, profile)}, baselines), RULES).locus == "net.3"
    )


def test_rival_matchings_must_agree():
    early, late = ([0, 1, 1],) * 2, ([0, 0, 1],) * 2
    assert audited_verdict(summary({"audited": early, "audited-2": early}), RULES).locus == "net.3"
    verdict = audited_verdict(summary({"audited": early, "audited-2": late}), RULES)
    assert (verdict.locus, verdict.reason) == (None, "matchings-disagree")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((False, 3, {5: True}), "GG6b-shape-C"),
        ((True, 4, {1: False, 5: True}), "GG6b-shape-A"),
        ((True, 30, {5: True}), "GG6b-shape-B"),
        ((True, 4, {10: False, 20: False}), "GG6b-shape-B"),
        ((True, 4, {10: False, 20: True}), "inconclusive"),
        ((True, 12, {5: True}), "inconclusive"),
    ],
)
def test_each_shape_call(arguments, expected):
    assert shape_call(*arguments) == expected
