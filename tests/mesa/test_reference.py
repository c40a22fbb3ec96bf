"""Against the Mesa study's harness, run on the bundled pairs."""

import numpy as np
import pandas as pd
import pytest
import torch

from benchmarks.hook_libraries import torch_hooks
from benchmarks.sweeps import Job, Loop
from hookedmesa import patch, probe, subspace
from hookedmesa.stats.patching import DIRECTIONS, Cell
from tests.helpers import REFERENCE


@pytest.fixture(scope="module")
def medium():
    return patch("medium-v1")


def assert_columns_match(ours, file, keys, skip=()):
    expected = pd.read_csv(REFERENCE / file).set_index(keys).drop(columns=list(skip))
    found = ours.set_index(keys).loc[expected.index, expected.columns]
    pd.testing.assert_frame_equal(
        found, expected, check_dtype=False, check_index_type=False, atol=1e-3, rtol=1e-3
    )


def by_direction(result, protocol, column):
    cells = result.cells.query("protocol == @protocol and not layer.str.contains('+', regex=False)")
    return cells[column].to_numpy().reshape(-1, 2).T


def test_medium_rows_and_aggregates(medium):
    aggregate, rows = (
        t.query("protocol == 'registered'") for t in list(medium.tables().values())[:2]
    )
    assert_columns_match(aggregate, "patch-aggregate.csv", ["condition", "layer", "direction"])
    # One seed's success divides by its own gap, which can be tiny.
    ratios = [name for name in rows if name.startswith("patch_success")]
    assert_columns_match(rows, "patch-rows.csv", ["condition", "seed", "layer"], ratios)


def test_medium_calls(medium):
    registered, audited = medium.registered, medium.audited
    assert (registered.call, registered.locus, registered.destructive_test) == (
        "GG6b-loc-A",
        "net.7",
        "blind",
    )
    assert medium.to_dict()["registered"]["call_recurrence"] == pytest.approx(0.86, abs=0.04)
    assert (audited.call, audited.locus) == ("distributed", "net.5")
    expected = [[0.17, 0.38, 0.94, 0.99], [0.21, 0.93, 0.96, 0.99]]
    np.testing.assert_allclose(by_direction(medium, "audited", "transfer"), expected, atol=0.02)
    assert repr(medium).startswith("The difference builds up")
    assert "net.7" in medium.to_dict()["disagreement"]


@pytest.mark.slow
def test_large_registered_sweep():
    result = patch("large-v3", protocol="registered")
    baselines = result.summary.baselines
    # As the pair's trainer measured them.
    assert baselines["terminal_alignment"][:2] == pytest.approx((0.594, 0.438), abs=0.002)
    assert baselines["old_basin_pref"][:2] == pytest.approx((2.30, 3.79), abs=0.01)
    with torch.no_grad():
        plain = Loop(Job("large-v3", 8), torch_hooks).registered()
    cells = [Cell("registered", n, way) for way in DIRECTIONS for n in result.rules.hidden_layers]
    ours = [result.measured.patched[cell]["terminal_alignment"][:8] for cell in cells]
    np.testing.assert_allclose(ours, plain, atol=0.01)
    assert result.registered.call == "GG6b-loc-D"


def test_probe_accuracy():
    names = {"medium-v1/protected": "lambda_0_97", "medium-v1/collapsed": "lambda_0_95"}
    cells = probe(list(names)).to_frame().replace({"policy": names})
    assert_columns_match(
        cells, "probe-accuracy.csv", ["policy", "layer", "feature"], ["r2_shuffled"]
    )
    assert cells["r2_shuffled"].abs().max() < 0.05
    assert (
        cells.query("policy == 'oracle' and feature == 'dist_to_x_goal'")["r2_test"].item() > 0.999
    )


def test_rank_five_fitted_on_the_slate():
    result = subspace(
        "medium-v1", layer="net.7", ranks=[5], protocol="registered", fit_seed_start=10000
    )
    assert_columns_match(result.cells, "subspace-k5-fit-on-slate.csv", ["direction"])
    assert result.cells["variance_captured"].tolist() == pytest.approx([0.964] * 2, abs=5e-4)
    assert result.shapes["registered"].call == "GG6b-shape-A"
