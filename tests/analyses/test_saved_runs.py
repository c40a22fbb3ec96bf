import codecs
import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from hookedmesa import HookedMesaPolicy, InputError, Pair, load_basis, patch, report, verdict
from tests.helpers import DATA, REFERENCE, contents

STORED = DATA / "version-1"
MEDIUM = (REFERENCE / "published-medium.csv").read_text()


def calls(result):
    return result.registered, result.audited


@pytest.fixture(scope="module")
def saved_run(planted_result, tmp_path_factory):
    return planted_result.save(tmp_path_factory.mktemp("saved") / "run")


def test_the_studys_own_calls_on_its_tables():
    medium, large = (verdict(REFERENCE / f"published-{tier}.csv") for tier in ("medium", "large"))
    found = medium.registered
    assert (found.call, found.locus, found.mech) == ("GG6b-loc-A", "net.7", "GG6b-mech-B")
    assert found.destructive_test == "not tested"
    assert large.registered.call == "GG6b-loc-D"
    assert large.cells["destructive"].all()


def test_a_table_with_both_readouts_needs_a_choice():
    with pytest.raises(InputError, match="readout="):
        verdict(REFERENCE / "patch-aggregate.csv")
    assert (
        verdict(REFERENCE / "patch-aggregate.csv", readout="old_basin_pref").registered.locus
        == "net.7"
    )


def test_a_saved_run_gives_the_same_verdict(planted_result, saved_run):
    again, original = verdict(saved_run).to_dict(), planted_result.to_dict()
    assert [again[k] for k in ("cells", "audited", "registered")] == [
        original[k] for k in ("cells", "audited", "registered")
    ]
    assert calls(verdict(saved_run / "axis-b-patch-aggregate.csv")) == calls(planted_result)


def test_a_run_without_each_seeds_rows_is_judged_from_its_aggregate(planted_result, saved_run):
    Path(shutil.copytree(saved_run, "run"), "axis-b-patch-success.csv").unlink()
    again = verdict("run")
    assert (calls(again), again.sides) == (calls(planted_result), planted_result.sides)
    assert "Intervals and recurrence need" in " ".join(repr(again).split())


def test_rows_missing_from_a_run_are_noticed(saved_run):
    path = Path(shutil.copytree(saved_run, "run")) / "axis-b-patch-success.csv"
    lines = path.read_text().splitlines()
    path.write_text("\n".join(lines[:5] + lines[6:]))
    with pytest.raises(InputError, match="16 seeds"):
        verdict("run")


def german(text):
    return re.sub(r"(?<=\d)\.(?=\d)", ",", text.replace(",", ";"))


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + MEDIUM.replace("\n", "\r\n").encode(),
        german(MEDIUM).encode(),
        MEDIUM.replace(",", "\t").upper().encode(),
        ("My table\n\n" + MEDIUM.replace("\n", "\n,,,,,\n\n")).encode(),
        "\n".join([MEDIUM.splitlines()[0], *MEDIUM.splitlines()[:0:-1]]).encode(),
    ],
)
def test_a_spreadsheets_copy_gives_the_same_call(saved):
    Path("table.csv").write_bytes(saved)
    assert calls(verdict("table.csv")) == calls(verdict(REFERENCE / "published-medium.csv"))


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b"", "empty"),
        (MEDIUM.encode("utf-16"), "UTF-8"),
        (MEDIUM.splitlines()[0].encode(), "no rows"),
        (MEDIUM[:-20].encode(), "line 9"),
        (MEDIUM.replace("0.944", "94%").encode(), "line 8.*94%"),
        (MEDIUM.replace("0.944", "").encode(), "median_patch_success is missing"),
        (german(MEDIUM).replace("2,659", "2.659").encode(), "2.659"),
        ((MEDIUM + MEDIUM.splitlines()[1]).encode(), "repeats"),
        ("\n".join(MEDIUM.splitlines()[:-1]).encode(), "no registered row for net.7"),
    ],
)
def test_a_table_that_cannot_be_trusted_names_the_cause(saved, message):
    Path("table.csv").write_bytes(saved)
    with pytest.raises(InputError, match=message):
        verdict("table.csv")


@pytest.mark.slow
def test_the_same_run_gives_the_same_files(planted_pair, saved_run):
    assert contents(patch(planted_pair, seeds=16).save("again")) == contents(saved_run)


def test_a_run_is_replaced_only_when_asked_and_never_with_a_users_file():
    result = verdict(REFERENCE / "published-medium.csv")
    folder = result.save("run")
    before = contents(folder)
    with pytest.raises(InputError, match="not empty"):
        result.save(folder)
    assert contents(result.save(folder, overwrite=True)) == before
    (folder / "reports" / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"notes\.txt"):
        result.save(folder, overwrite=True)


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
@pytest.mark.parametrize(
    ("operation", "earlier_run"), [("write_bytes", False), ("write_bytes", True), ("rename", True)]
)
def test_a_save_that_fails_midway_changes_nothing(
    error, operation, earlier_run, monkeypatch, tmp_path
):
    result = verdict(REFERENCE / "published-medium.csv")
    if earlier_run:
        shutil.copytree(STORED / "run", "run")
    before, original, count = contents(tmp_path), getattr(Path, operation), iter(range(100))

    def failing(path, argument):
        if next(count) == 2:
            raise error
        return original(path, argument)

    monkeypatch.setattr(Path, operation, failing)
    with pytest.raises(error):
        result.save("run", overwrite=True)
    assert contents(tmp_path) == before
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.slow
def test_names_stay_text_everywhere(planted_pair):
    names = ("=1+1<script>alert(1)</script>", "[bold]$\\bad{$\x1b[2J")
    result = patch(Pair.of(*planted_pair, names), seeds=4, explain=False)
    folder = result.save("run")
    page = report(folder).read_text()
    assert "<script>" not in page + result._repr_html_()
    assert "&lt;script&gt;" in page
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    assert page.count("<img") == len(result.figures())
    assert "[bold]" in repr(result)
    assert "\x1b" not in repr(result)
    assert pd.read_csv(folder / "axis-b-patch-aggregate.csv")["pair"][0].startswith("'=1+1")
    assert verdict(folder).sides == names


def test_a_report_embeds_nothing_from_outside_its_run():
    shutil.copytree(STORED / "run", "run")
    Path("run/reports/profile.png").rename("private.png")
    Path("run/reports/profile.png").symlink_to(Path("private.png").resolve())
    with pytest.raises(InputError, match="outside"):
        report("run")


def test_files_of_version_one_still_open():
    policy = HookedMesaPolicy.from_pretrained(STORED / "policy.safetensors")
    expected = json.loads((STORED / "policy-action.json").read_text())
    assert policy(torch.arange(3.0)).tolist() == pytest.approx(expected, abs=1e-6)
    basis = load_basis(STORED / "basis.safetensors")
    assert (basis.directions.tolist(), basis.layer) == ([[0, 1], [1, 0], [0, 0]], "net.1")
    assert verdict(STORED / "run").audited.locus == "net.5"
    assert "net.5" in report(STORED / "run", "page.html").read_text()


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("policy.safetensors", HookedMesaPolicy.from_pretrained),
        ("basis.safetensors", load_basis),
        ("run/manifest.json", lambda path: verdict(path.parent)),
    ],
)
def test_a_newer_version_is_refused_by_name(name, read):
    path = Path(shutil.copytree(STORED, "copy")) / name
    path.write_bytes(re.sub(rb'(version\\?": )1', rb"\g<1>7", path.read_bytes()))
    with pytest.raises(InputError, match="format version 7"):
        read(path)


@pytest.mark.parametrize("ends", [[None, 1], ["n/a", 1], [float("nan"), 1], [0]])
def test_a_damaged_range_in_the_manifest_is_named(ends):
    path = Path(shutil.copytree(STORED / "run", "copy")) / "manifest.json"
    manifest = json.loads(path.read_bytes())
    manifest["pairs"][0]["health_range"] = ends
    path.write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=r"manifest\.json: its health_range"):
        verdict(path.parent)
