"""Work that is left out, put off or kept on the device changes no answer."""

import numpy as np
import pytest
import torch

from hookedmesa import Arm, HookedMesaPolicy, Trial, diff, verdict
from hookedmesa.analyses.diff import run as diffing
from hookedmesa.analyses.diff.comparison import DiffPlan, comparing
from hookedmesa.analyses.diff.hybrids import Schedule
from hookedmesa.analyses.pairs import load_pair, prepare_pair
from hookedmesa.analyses.patch import run as auditing
from hookedmesa.analyses.rules import Clause, Rule
from hookedmesa.episodes import loop
from hookedmesa.episodes.arms import Runners
from hookedmesa.episodes.batches import Job
from hookedmesa.episodes.record import Recorder
from hookedmesa.errors import InputError
from hookedmesa.mesa.patching.run import patch_pair
from tests.helpers import cli

SMALL = ("small-signature-terminal", "small-reward")


def audited(pair, every_cell, seeds=16):
    trial, ready = prepare_pair(load_pair(pair), {"seeds": seeds})
    plan = auditing.PatchPlan(pictures=False, every_cell=every_cell)
    return patch_pair(ready, trial, plan, "audited")


@pytest.mark.parametrize(
    ("pair", "seeds"), [(SMALL[:1] * 2, 4), pytest.param("large-v3", 64, marks=pytest.mark.slow)]
)
def test_a_last_layer_that_names_nothing_spares_the_others(monkeypatch, pair, seeds):
    monkeypatch.setattr(auditing, "FEWEST_WEIGHTS_TO_SKIP", 0)
    short, whole = audited(pair, False, seeds), audited(pair, True, seeds)
    *earlier, last = whole.rules.hidden_layers
    assert (short.unpatched, whole.unpatched) == (earlier, [])
    assert (short.audited.call, short.audited.locus) == (whole.audited.call, whole.audited.locus)
    np.testing.assert_equal(
        short.summary.cells, {cell: whole.summary.cells[cell] for cell in short.summary.cells}
    )
    assert f"Only {last} was patched" in short.details()
    assert verdict(short.save("run")).audited == short.audited


@pytest.mark.slow
def test_a_last_layer_that_works_spares_none(monkeypatch):
    monkeypatch.setattr(auditing, "FEWEST_WEIGHTS_TO_SKIP", 0)
    short, whole = audited("medium-v1", False), audited("medium-v1", True)
    assert short.audited.locus and short.audited == whole.audited
    assert list(short.summary.cells.items()) == list(whole.summary.cells.items())
    short.cells[short.cells["layer"] == "net.7"].to_csv("last.csv")
    with pytest.raises(InputError, match=r"no audited row for net\.1"):
        verdict("last.csv")


@pytest.mark.slow
def test_the_opening_is_printed_before_the_search_and_only_once(monkeypatch):
    asked = "diff", *SMALL, "--seeds=8", "--budget=350"
    printed = " ".join(cli(*asked).stdout.split())
    sentence = diff(SMALL, seeds=8, budget=350).sentence
    assert printed.startswith(sentence) and printed.count(" beats ") == 1

    def stop(*arguments):
        raise InputError("The search was reached.")

    monkeypatch.setattr(diffing, "_with_findings", stop)
    early = " ".join(cli(*asked).stdout.split())
    assert " beats " in early and sentence.startswith(early)
    assert not cli(*asked, "--json").stdout


def test_hand_overs_keep_to_an_accelerators_schedule_and_out_of_numpy(monkeypatch):
    trial, pair = prepare_pair(load_pair(SMALL), {"seeds": 4})
    rings = np.random.default_rng(0).random((2, 50)) < 0.5
    rule = Rule.of(Clause(0, True, 0.5), Clause(6, False, 20))
    jobs, calls = [(each, range(3)) for each in (rule, Schedule(*rings))], []
    with comparing(pair, trial, DiffPlan(budget=400)) as compared:
        expected = compared.hybrids.run(jobs)
        monkeypatch.setitem(loop.STEPS_BETWEEN_CHECKS, "cpu", 25)
        to_numpy = torch.Tensor.numpy
        counted = lambda tensor, **options: calls.append(1) or to_numpy(tensor, **options)  # noqa: E731
        monkeypatch.setattr(torch.Tensor, "numpy", counted)
        found = compared.hybrids.run(jobs)
    assert found[0].steps.min() < found[0].steps.max() == 200 > len(calls)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours[:3], theirs[:3])
        assert all(map(np.array_equal, ours.held, theirs.held))


def test_an_accelerators_batches_follow_its_memory():
    policy, trial = HookedMesaPolicy.from_pretrained("medium-v1/protected"), Trial.of(seeds=2)

    def rows(memory, *watchers):
        job = Job(Runners(trial), {0: Arm(policy)}, None, {}, watchers, (), False)
        return job.rows_that_fit(memory)

    assert rows(80e9) > 5 * 4096 and rows(80e9) == pytest.approx(10 * rows(8e9), rel=1e-3)
    recorded = rows(8e9, Recorder(trial, ["net.7"]))
    assert recorded < rows(8e9) and recorded * 200 * 256 * 4 < 8e9 / 4
