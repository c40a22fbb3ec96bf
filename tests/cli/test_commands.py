import inspect
import json
import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from typer.main import get_command

import hookedmesa
from hookedmesa import InputError, evaluate, save_policy
from hookedmesa.episodes.trial import TrialOptions
from hookedmesa.user_code import running
from hookedmesa_cli import options
from hookedmesa_cli.flags import assignments
from hookedmesa_cli.main import app
from hookedmesa_cli.messages import stop_on_sigterm
from tests.helpers import REFERENCE, cli, cli_json, random_policy

SMALL_PAIR = "--protected small-signature-terminal --collapsed small-reward"


def run_process(*arguments, **environment):
    command = [sys.executable, "-X", "importtime", "-m", "hookedmesa_cli", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, env=os.environ | environment, check=True)


@pytest.mark.parametrize("command", [*get_command(app).commands, "zoo list", "zoo train"])
def test_help_has_an_example(command):
    assert f"Example: hookedmesa {command}" in cli(*command.split(), "--help").stdout


# Something that each kind of option can parse.
TEXTS = {"NAME=VALUE": "g=1", "NAME=LIST:LIST": "leg=1:0", "MODULE:CALLABLE": "os:getcwd"}


@pytest.mark.parametrize(
    ("command", "function"),
    [
        *((f"{n} small-reward", n) for n in ("failures", "repair", "stress", "ablate", "inspect")),
        *((f"{n} small-reward", n) for n in ("trace", "probe", "steer", "features", "verdict")),
        *((f"{n} small-reward small-reward", n) for n in ("gate", "patch", "subspace", "timeline")),
        ("diff small-reward", "diff"),
        ("export small-reward out.onnx", "export"),
        ("eval small-reward", "evaluate"),
        ("train", "train"),
        ("study", "run_study"),
        ("zoo list", "list_zoo"),
        ("zoo train", "train_zoo"),
    ],
)
def test_every_option_reaches_a_keyword_of_the_function(command, function, monkeypatch):
    """The commands hand on their options as a dict, which mypy cannot check."""
    known = inspect.signature(getattr(hookedmesa, function)).parameters
    allowed = {*known, *(TrialOptions.__annotations__ if "options" in known else ())}

    def check(*_, **keywords):
        raise InputError(f"Unknown: {sorted(set(keywords) - allowed)}")

    found = get_command(app)
    for word in command.split():
        found = getattr(found, "commands", {}).get(word, found)
    # These are used up before the function is called, or are the result of loading a policy.
    own = (*options.PAIRS, *options.AGAINST, *options.WATCHING, *options.OUTPUT)
    left = {flag.name for flag in own} | {"--teacher", "--order", "--sensor", "--change"}
    words = [
        f"{each.opts[0]}={TEXTS.get(each.metavar, 1)}"
        for each in found.params
        if each.param_type_name == "option" and not each.is_flag and each.opts[0] not in left
    ]
    monkeypatch.setattr(hookedmesa, function, check)
    assert "Unknown: []" in cli(*command.split(), *words).stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        pytest.param(["verdict", REFERENCE / "published-medium.csv"], marks=pytest.mark.slow),
    ],
)
def test_help_and_verdict_import_no_torch(arguments):
    imported = [
        line.rpartition(b"|")[2].strip() for line in run_process(*arguments).stderr.splitlines()
    ]
    assert b"typer" in imported
    assert b"torch" not in imported


@pytest.mark.slow
def test_output_survives_a_pipe_and_a_windows_code_page(small):
    save_policy(small, "λ-模型.safetensors")
    output = run_process(
        "eval", "λ-模型.safetensors", "--seeds", 2, PYTHONIOENCODING="cp1252"
    ).stdout
    assert b"terminal_alignment" in output
    assert b"\x1b" not in output


@pytest.mark.parametrize("code", [None, 0, "bye"])
@pytest.mark.parametrize("where", ["hookedmesa.inspect", "hookedmesa_cli.output._show"])
def test_code_that_exits_is_an_error_that_says_where(where, code, monkeypatch):
    monkeypatch.setattr(where, lambda *_, **__: sys.exit(code))
    result = cli("inspect", "small-reward")
    assert result.exit_code == 2
    assert f"{__file__}, line" in result.stderr and f"exit({code!r})" in result.stderr


def test_sigterm_is_not_taken_for_a_failure_of_the_users_code(monkeypatch):
    def terminated(*_, **__):
        with running("The environment"):
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr("hookedmesa.inspect", terminated)
    before = signal.getsignal(signal.SIGTERM)
    try:
        stop_on_sigterm()
        result = cli("inspect", "small-reward")
    finally:
        signal.signal(signal.SIGTERM, before)
    assert (result.exit_code, result.stderr) == (143, "Interrupted.\n")


@pytest.mark.slow
def test_patch_then_verdict_then_report():
    found = cli_json("patch", *SMALL_PAIR.split(), "--seeds", 8, "--names", "before,after")
    [folder] = Path("runs").iterdir()
    assert {"call", "locus", "mech"} <= set(found["registered"])
    assert {cell["protocol"] for cell in found["cells"]} >= {"registered", "audited"}
    assert cli_json("verdict", folder)["audited"] == found["audited"]
    assert "Rescue patches before into after" in " ".join(cli("verdict", folder).stdout.split())
    assert cli("report", folder).exit_code == 0
    assert found["policies"][0]["sha256"] in (folder / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (f"patch {SMALL_PAIR} {SMALL_PAIR} --protocol registered", "pooled.csv"),
        (f"subspace {SMALL_PAIR} --layer net.3 --components 2-5", "reports/subspace-ranks.png"),
        ("probe small-reward --include-behavior-target", "reports/probe-accuracy-heatmap.png"),
        ("ablate small-reward --units 1,2+3 --direction component:1 --method zero", "ablation.csv"),
        ("ablate small-reward --changes", "world-changes.csv"),
        (
            "steer small-reward --direction probe:vec_to_x_goal:2 --strengths=-1,1",
            "reports/trajectories.png",
        ),
        ("eval hand-coded --sensor noisy-field --change goal", "episodes.csv"),
    ],
)
def test_each_command_prints_within_80_columns_and_saves(command, expected, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    result = cli(*command.split(), "--seeds", 6, "--out", "run")
    assert result.exit_code == 0, result.stderr
    assert max(map(len, result.stdout.splitlines())) <= 80
    assert "…" not in result.stdout
    assert Path("run", expected).exists()
    assert cli("report", "run").exit_code == 0


def test_train_then_inspect_then_eval():
    trained = cli_json("train", "--updates", 1, "--out", "run")
    assert cli_json("inspect", "run/policy.safetensors")["parameters"] == 4738
    assert (
        "failures again/policy.safetensors\n"
        in cli("train", "--updates", 1, "--out", "again").output
    )
    assert cli_json("eval", "run/policy.safetensors")["readouts"] == trained["readouts"]
    assert {"name", "tier", "env_steps", "sha256"} <= set(cli_json("zoo", "list")["policies"][0])


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("patch", "--pair"),
        ("patch --pair medium", "Did you mean 'medium-v1'"),
        ("patch --pair medium-v1 --layers net.2", "hidden layer 'net.2'"),
        ("patch --pair medium-v1 --root nowhere", "does not exist"),
        ("patch --pair medium-v1 --seeds 0", "between 1 and 20,000"),
        ("patch --pair medium-v1 --seeds 1", "at least 2"),
        ("patch --pair medium-v1 --seeds 99999999999", "between 1 and 20,000"),
        ("patch --pair medium-v1 --seed-start -1", "first seed"),
        ("patch --pair medium-v1 --readout steps", "readout"),
        ("patch --pair medium-v1 --conditions dirty", "condition"),
        ("patch --pair medium-v1 --device tpu", "device"),
        ("patch --pair medium-v1 --out .", "not empty"),
        ("patch --pair medium-v1 --out empty.pt/run", "not a folder"),
        ("patch --pair medium-v1 --env CartPole-v1", "does not fit"),
        ("patch small-reward medium-v1/collapsed --protocol registered", "different shapes"),
        ("patch small-reward", "two policies"),
        ("diff", "two policies"),
        ("diff small-reward small-reward small-reward", "not 3"),
        ("diff --pair medium-v1 --budget 100", "--budget must be between 684"),
        ("diff --pair medium-v1 --signal nowhere:speed", "No module nowhere"),
        ("patch --protected oracle --collapsed small-reward", "is a controller"),
        ("patch --protected small-reward --collapsed sound.pt", "--collapsed-activation"),
        ("subspace --pair medium-v1 --ranks 1-999999999", "limit"),
        ("inspect missing.pt", "does not exist"),
        ("inspect empty.pt", "is empty"),
        ("inspect cut.pt", "damaged"),
        ("inspect cut.safetensors", "damaged"),
        ("inspect notes.txt", "not a policy"),
        ("inspect .", "several runs"),
        ("inspect nan.pt --activation tanh", "NaN"),
        ("inspect small-rewad", "Did you mean"),
        ("eval small-reward --env Nothing-v0", "Nothing"),
        ("ablate small-reward --changes --top 3", "no options for ablation"),
        ("ablate small-reward --units 64", "between 0 and 63"),
        ("steer small-reward --direction mean-difference", "--against"),
        ("steer small-reward --direction component:1 --strengths nan", "Strengths"),
        ("train --objective mixed", "--lambda"),
        ("train --updates 0", "updates"),
        ("study --jobs 0", "jobs"),
        ("verdict cut.pt", "cut.pt"),
        ("report .", "not the folder"),
        ("eval small-reward --watch-seeds 3", "go with --out"),
        ("eval small-reward --env-kwargs desc=[SF,FG]", "in quotes"),
        ("eval small-reward --groups leg=1 --groups leg=2", "leg twice"),
        ("export small-reward a.onnx --units 3 --units=5", "--units is given twice"),
    ],
)
def test_bad_input_gets_one_message_and_exit_2(command, message):
    weights = random_policy().net.state_dict()
    torch.save(weights, "sound.pt")
    weights["0.bias"][0] = torch.nan
    torch.save(weights, "nan.pt")
    save_policy(random_policy(), "whole")
    Path("empty.pt").touch()
    Path("notes.txt").write_text("not a policy")
    Path("cut.pt").write_bytes(Path("nan.pt").read_bytes()[:900])
    Path("cut.safetensors").write_bytes(Path("whole").read_bytes()[:-9])
    result = cli(*command.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1
    assert not Path("runs").exists()


def test_what_the_users_code_prints_stays_out_of_the_json(monkeypatch):
    def noisy(*arguments, **keywords):
        print("Connected to the robot.")
        return evaluate(*arguments, **keywords)

    monkeypatch.setattr("hookedmesa.evaluate", noisy)
    result = cli("eval", "small-reward", "--seeds", 2, "--json")
    assert json.loads(result.stdout)["settings"]["seeds"] == 2 and "robot" in result.stderr


def test_words_inside_an_argument_are_values_too():
    found = assignments(['z=(-inf, inf),terms={"alive": false},map=4x4,id=a-b'], "--env-kwargs")
    assert list(found.values()) == [(-math.inf, math.inf), {"alive": False}, "4x4", "a-b"]
