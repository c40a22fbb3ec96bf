"""The answer first, in about 30 lines, and a next command that runs."""

import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from typer.main import get_command

from hookedmesa import InputError, Pair, evaluate, patch, save_policy, verdict
from hookedmesa.policy.names import told_apart
from hookedmesa.reports.document import Suggestion
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.run import PolicyRecord, Run
from hookedmesa_cli.main import app
from tests.helpers import DATA, REFERENCE, cli, cli_json, random_policy

PAIR = "small-signature-terminal small-reward"
PENDULUM = "--env Pendulum-v1 --max-steps 20 --seeds 6"


def words(text):
    return " ".join(text.split())


def suggested(result):
    lines = (line for line in result.stderr.splitlines() if line.startswith("hookedmesa "))
    return [shlex.split(line)[1:] for line in lines]


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    monkeypatch.setattr("hookedmesa.reports.result.Result._pictures", lambda *_: {})


@pytest.fixture
def twins():
    """Two bare networks in files of one name, which load only with --activation."""
    for seed, folder in enumerate(("my sac", "ppo")):
        Path(folder).mkdir()
        torch.save(random_policy((3, 4, 1), seed=seed).net.state_dict(), f"{folder}/agent.pt")
    return "'my sac/agent.pt' ppo/agent.pt --activation tanh"


@pytest.mark.parametrize(
    ("command", "opening", "following"),
    [
        pytest.param(
            f"patch {PAIR} --seeds 8 --no-explain",
            "The difference",
            ["report", "patch"],
            marks=pytest.mark.slow,
        ),
        ("eval small-reward --seeds 3", "small-reward has a mean", ["failures", "ablate"]),
        ("ablate small-reward --top 12 --seeds 6", "Holding unit", ["report", "ablate"]),
        (
            "features small-reward --steps 5 --seeds 4 --size 8 --active 2",
            "2 features at a time",
            ["report", "ablate"],
        ),
        ("export small-reward out.onnx --seeds 2", "Wrote small-reward", ["inspect"]),
        ("inspect small-reward", "small-reward was read as", ["eval"]),
    ],
)
def test_a_short_answer_ends_with_commands_that_run(command, opening, following, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    result = cli(*command.split())
    assert result.stdout.startswith(opening)
    assert len(result.output.splitlines()) <= 33
    assert result.stdout.count("\n──") <= 1
    assert [each[0] for each in suggested(result)] == following
    assert cli(*suggested(result)[-1]).exit_code == 0


def test_files_of_one_name_go_by_their_folders_and_keep_their_options(twins):
    result = cli("eval", *shlex.split(f"{twins} {PENDULUM}"))
    assert {line.split("  ")[0] for line in result.stdout.splitlines()} >= {"my sac", "ppo"}
    [command] = suggested(result)
    found = cli_json(*command, "--budget", 340)
    assert set(found["names"]) == {"my sac", "ppo"}
    assert found["settings"]["env"]["max_steps"] == 20
    probed = cli_json("probe", *shlex.split(f"{twins} {PENDULUM} --target obs:0"))
    assert {cell["policy"] for cell in probed["cells"]} == {"my sac", "ppo"}


@pytest.mark.parametrize(
    ("sources", "expected"),
    [
        (["a/x/m.zip", "b/x/m.zip", "c/x/m.zip"], ["a", "b", "c"]),
        (["a/x/m.zip", "a/y/m.zip", "b/y/m.zip"], ["a/x", "a/y", "b/y"]),
        (["run/1/m.zip", "run/2/m.zip"], ["1/m", "2/m"]),
        (["m.zip", "m.onnx"], ["m.zip", "m.onnx"]),
        (["a/m.zip", "a/m.zip"], ["m", "m"]),
        (["a/m.zip", None], ["m", "m"]),
    ],
)
def test_names_come_from_where_paths_differ(sources, expected):
    assert told_apart(["m"] * len(sources), sources) == expected


def test_nameless_sides_are_not_called_by_the_studys_words():
    pair = Pair.of(random_policy((3, 4, 1)), random_policy((3, 4, 1), seed=1))
    result = patch(pair, env="Pendulum-v1", max_steps=20, seeds=6, explain=False)
    assert pair.names == ("policy A", "policy B")
    assert not any(word in repr(result) for word in ("protected", "collapsed", "GG6b"))
    assert "Registered protocol" in result.details()


def test_the_registered_call_stands_beside_its_meaning_and_details_add_the_rest():
    table = REFERENCE / "published-large.csv"
    short, whole = (words(cli("verdict", table, *more).stdout) for more in ((), ["--details"]))
    assert "GG6b-loc-D: replaying recorded activations mostly gives erratic scores" in short
    assert "median" not in short and whole.startswith(short)
    assert "ratio of means" in whole and "pulls the mean far from the median" in whole
    assert "ratio of means" in verdict(table).details()


def test_what_bears_on_the_answer_stays_in_the_short_view():
    policy = random_policy((3, 4, 1))
    policy.info = replace(policy.info, notes=("No normaliser was found.",))
    said = words(repr(evaluate(policy, env="Pendulum-v1", max_steps=5, seeds=2)))
    assert "No normaliser was found." in said and "cut at 5 steps" in said


def test_a_note_on_each_checkpoint_takes_one_line_and_hides_no_other():
    policies = [PolicyRecord(f"m{n}", notes=(f"It uses stats_{n}.pkl.",)) for n in range(9)]
    policies.append(PolicyRecord("last", notes=("Observations are left raw.",)))
    blocks = provenance(Run(tuple(policies)))
    in_view = [block.text for block in blocks if not block.detail]
    assert len(blocks) == 10 and in_view[1:] == ["last: Observations are left raw."]


def test_in_one_stream_a_loaders_note_comes_once_and_after_the_answer(twins, monkeypatch):
    monkeypatch.setattr("hookedmesa_cli.output._streams_meet", lambda: True)
    said = words(cli("inspect", "ppo/agent.pt", "--activation", "tanh").output)
    assert said.startswith("agent was read as") and said.count("The last Linear's output") == 1


def test_control_characters_in_a_name_reach_no_stream(small):
    name = "a\x1b]0;x\x07\x9b2J\u202eb.safetensors"
    save_policy(small, name)
    for command in (["eval", name, "--seeds", 2], ["eval", name, "--env", "CartPole-v1"]):
        shown = cli(*command, "--details").output
        assert "a\\x1b" in shown and all(line.isprintable() for line in shown.split("\n"))
    with pytest.raises(InputError) as refusal:
        evaluate(name, env="CartPole-v1")
    assert str(refusal.value).isprintable()


@pytest.mark.parametrize("command", ["", *get_command(app).commands, "zoo list"])
def test_help_shows_no_types(command):
    shown = cli(*command.split(), "--help").stdout
    assert "--help" in shown and "<" not in shown


@pytest.mark.parametrize(("sizes", "following"), [((3, 4, 1), "trace"), ((3, 1), "ablate")])
@pytest.mark.slow
def test_an_input_that_matters_is_traced_only_through_hidden_layers(sizes, following):
    save_policy(random_policy(sizes), "agent.safetensors")
    where = ["--env", "Pendulum-v1", "--max-steps", 20, "--seeds", 32]
    result = cli("ablate", "agent.safetensors", "--channels", "--method", "zero", *where)
    _, command = suggested(result)
    assert command[0] == following and cli(*command).exit_code == 0


def test_a_diff_of_two_environments_hands_its_failure_to_the_next_command(monkeypatch):
    monkeypatch.setattr("hookedmesa.diff", lambda policy, **_: evaluate(policy, seeds=3))
    result = cli("diff", "small-reward", "--other-env", "Other-v0", "--failure", "cost>5")
    [command] = (each for each in suggested(result) if each[0] == "failures")
    assert command[-4:] == ["--other-env", "Other-v0", "--failure", "cost>5"]


def following(monkeypatch, command, suggestion):
    """The next command, where the result of `command` makes this suggestion."""
    result = evaluate("small-reward", seeds=2)
    monkeypatch.setattr(type(result), "suggestions", lambda *_: [suggestion])
    monkeypatch.setattr(f"hookedmesa.{command.split()[0]}", lambda *_, **__: result)
    return shlex.join(suggested(cli(*shlex.split(command)))[-1])


@pytest.mark.parametrize(("readout", "kept"), [("cost", True), ("return", False)])
def test_better_follows_its_own_readout_to_the_next_command(readout, kept, monkeypatch):
    again = Suggestion("Again", "patch", (), ("--seeds", "99", "--readout", readout))
    line = following(monkeypatch, f"patch {PAIR} --readout cost --better lower", again)
    assert ("--better lower" in line) == kept


def test_a_second_repair_is_of_the_same_problem(twins, monkeypatch):
    start = "repair 'my sac/agent.pt' --teacher ppo/agent.pt"
    rest = "--hold x:higher --budget 9000 --changes mass=1:2 --activation tanh --activation relu"
    again = Suggestion("Again", "repair", options=("--aim", "failures"))
    assert following(monkeypatch, f"{start} {rest}", again) == f"{start} --aim failures {rest}"


@pytest.mark.slow
def test_a_verdict_on_another_readout_does_not_point_to_the_runs_page():
    run = DATA / "version-1" / "run"
    assert suggested(cli("verdict", run)) == [["report", str(run)]]
    other = cli("verdict", run, "--readout", "old_basin_pref")
    assert other.exit_code == 0 and not suggested(other)
