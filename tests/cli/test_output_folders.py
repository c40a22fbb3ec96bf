"""No command loses a file, or finds out only after its work that it cannot save."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from hookedmesa import (
    InputError,
    ShadowField,
    evaluate,
    probe,
    report,
    save_policy,
    subspace,
    verdict,
)
from hookedmesa.reports.manifest import read_manifest
from tests.helpers import DATA, cli, contents

PAIR = "--protected small-signature-terminal --collapsed small-reward"
STORED = DATA / "version-1" / "run"


@pytest.fixture(scope="module")
def run_with_a_basis(tmp_path_factory):
    result = subspace(tuple(PAIR.split()[1::2]), layer="net.3", ranks=[1], seeds=2)
    return result.save(tmp_path_factory.mktemp("run"))


@pytest.fixture
def no_episodes(monkeypatch):
    return lambda: monkeypatch.setattr(ShadowField, "start", lambda *_: pytest.fail("It ran."))


@pytest.mark.parametrize(
    "command",
    [
        f"subspace {PAIR} --basis run/basis-audited.safetensors",
        "steer small-reward --direction ./run/../run/basis-audited.safetensors:1",
        "steer small-reward --direction link.safetensors",
        "train --updates 1 --checkpoints run/checkpoints",
    ],
)
def test_overwrite_never_takes_what_the_command_uses(command, no_episodes, run_with_a_basis):
    shutil.copytree(run_with_a_basis, "run")
    Path("link.safetensors").symlink_to("run/basis-audited.safetensors")
    before = contents("run")
    no_episodes()
    result = cli(*command.split(), "--out", "run", "--overwrite")
    assert (result.exit_code, contents("run")) == (2, before)
    assert "would remove it" in result.stderr


def test_nor_does_saving_from_python():
    before = contents(shutil.copytree(STORED, "run"))
    with pytest.raises(InputError, match="would remove it"):
        verdict("run").save("run", overwrite=True)
    with pytest.raises(InputError, match="part of the run"):
        report("run", "run/matching.csv", overwrite=True)
    assert contents("run") == before


def test_a_folder_that_cannot_be_made_is_refused_first(no_episodes):
    no_episodes()
    result = cli("eval", "small-reward", "--out", Path("new", "n" * 300))
    assert result.exit_code == 2 and "Cannot write" in result.stderr
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--out", "loop"], "loop is not a folder"),
        (["--env", ""], "--env is empty"),
        (["--env-kwargs", "a={[1]:2}"], "cannot read"),
    ],
)
def test_so_is_an_option_that_makes_no_sense(options, cause, no_episodes):
    no_episodes()
    Path("loop").symlink_to("loop")
    result = cli("eval", "small-reward", *options)
    assert result.exit_code == 2 and cause in result.stderr


def test_a_page_does_not_take_the_place_of_a_folder():
    with pytest.raises(InputError, match="is a folder"):
        report(shutil.copytree(STORED, "run"), "run/reports", overwrite=True)


@pytest.mark.parametrize("options", [["--out", "run"], ["--out", "run", "--overwrite"], []])
def test_a_folder_that_is_taken_during_the_work_costs_neither_run(options, monkeypatch):
    def overtaken(*arguments, **keywords):
        shutil.copytree(STORED, taken)
        return probe(*arguments, **keywords)

    monkeypatch.setattr("hookedmesa_cli.output.time", SimpleNamespace(strftime=lambda _: "now"))
    monkeypatch.setattr("hookedmesa_cli.output.secrets", SimpleNamespace(token_hex=lambda _: "0"))
    monkeypatch.setattr("hookedmesa.probe", overtaken)
    monkeypatch.setattr("hookedmesa.reports.result.Result._pictures", lambda *_: {})
    taken = Path("run" if options else "runs/probe-now-0")
    result = cli("probe", "small-reward", "--seeds", 6, "--target", "obs:0", *options)
    [other] = set(taken.parent.iterdir()) - {taken}
    assert contents(taken) == contents(STORED)
    assert read_manifest(other).command == "probe"
    assert result.stdout and other.name in result.stderr
    assert result.exit_code == (2 if options else 0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_weights_of_any_precision_run(small, dtype):
    save_policy(small.to(dtype), "policy.safetensors")
    found = evaluate("policy.safetensors", seeds=4).readouts["return"]
    assert evaluate(small, seeds=4).readouts["return"] == pytest.approx(found, rel=1e-4)
    assert evaluate(small.float(), seeds=4).readouts["return"] == pytest.approx(found, rel=1e-3)
