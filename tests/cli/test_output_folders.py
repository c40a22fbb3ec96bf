"""No command loses a file, or finds out only after its work that it cannot save."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hookedmesa import InputError, ShadowField, evaluate, report, save_policy, subspace, verdict
from hookedmesa.reports.manifest import check_output_folder
from tests.helpers import DATA, cli, contents

PAIR = "--protected small-signature-terminal --collapsed small-reward"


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
def test_overwrite_never_takes_what_the_command_uses(command, no_episodes):
    subspace(tuple(PAIR.split()[1::2]), layer="net.3", ranks=[1], seeds=2).save("run")
    Path("link.safetensors").symlink_to("run/basis-audited.safetensors")
    before = contents("run")
    no_episodes()
    result = cli(*command.split(), "--out", "run", "--overwrite")
    assert (result.exit_code, contents("run")) == (2, before)
    assert "would remove it" in result.stderr


def test_nor_does_saving_from_python():
    before = contents(shutil.copytree(DATA / "version-1" / "run", "run"))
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


KILLED_AT_A_MOVE = """
import os, pathlib, sys
from hookedmesa.files import write_folder

rename, moves = pathlib.Path.rename, iter(range(int(sys.argv[1]), -1, -1))
pathlib.Path.rename = lambda *paths: rename(*paths) if next(moves) else os._exit(9)
run = pathlib.Path("run")
files = dict.fromkeys(["episodes.csv", "reports/x", "manifest.json"], b"")
write_folder(run, files, [*run.rglob("*")])
"""


@pytest.mark.parametrize("moves", [0, 2, 5, 6])
def test_a_save_that_was_killed_is_undone_by_the_next(moves):
    before = contents(evaluate("oracle", seeds=2).save("run"))
    assert subprocess.run([sys.executable, "-c", KILLED_AT_A_MOVE, str(moves)]).returncode == 9
    assert contents("run") != before
    check_output_folder(Path("run"), overwrite=True)
    assert contents("run") == before


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_weights_of_any_precision_run(small, dtype):
    save_policy(small.to(dtype), "policy.safetensors")
    found = evaluate("policy.safetensors", seeds=4).readouts["return"]
    assert evaluate(small, seeds=4).readouts["return"] == pytest.approx(found, rel=1e-4)
    assert evaluate(small.float(), seeds=4).readouts["return"] == pytest.approx(found, rel=1e-3)
