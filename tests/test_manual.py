"""The manual's examples are run, and its links and names are checked."""

import doctest
import importlib
import inspect
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from typer.main import get_command

import hookedmesa
from docs import make_api
from hookedmesa_cli.main import app
from tests.helpers import cli
from tests.manual import README, ROOT, examples, unprinted

PAGES = [README, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
WRITTEN = [page for page in PAGES if page != make_api.PAGE]
# What `.ci/run` does to reach these tests, and the benchmarks.
NOT_EXAMPLES = re.compile(r"pip install |make [a-z-]+$|python -m benchmarks\.|git clone ")
# YAML is shown, and not run.
LANGUAGES = ("python", "bash", "yaml")
AGENTS = [
    (folder := os.environ.get(f"HOOKEDMESA_{name}")) and Path(folder).resolve()
    for name in ("PAIRS", "FAILING")
]
PUBLIC_AGENT = re.compile(r"rl-trained-agents/\w+/[\w-]+")


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def run_commands(example):
    # It imports Stable-Baselines3 and Atari, which the quick tests here do not need.
    from tests.manual_files import make_those_named

    printed = ""
    for words in example.commands:
        if not NOT_EXAMPLES.match(" ".join(words)):
            assert words[0] == "hookedmesa"
            make_those_named(words)
            result = cli(*words[1:])
            is_failed_gate = words[1] == "gate" and example.quoted.startswith("Failed")
            assert result.exit_code == int(is_failed_gate), result.stderr
            printed += result.output
    assert not unprinted(example.quoted, printed), printed


@pytest.fixture
def write_module(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def write(name, code):
        names.append(name)
        sys.modules.pop(name, None)
        Path(f"{name}.py").write_text(code, encoding="utf-8")
        importlib.invalidate_caches()

    yield write
    for name in names:
        sys.modules.pop(name, None)


@pytest.mark.slow
@each_page([page for page in WRITTEN if examples(page)])
def test_examples_run(page, write_module):
    namespace = {}
    for example in examples(page):
        assert example.language in LANGUAGES, "A text block quotes the commands above it."
        if module := re.match(r"# (\w+)\.py\n", example.code):
            write_module(module[1], example.code)
        elif example.language == "python":
            exec(compile(example.code, page.name, "exec"), namespace)
        elif not (example.is_main_job or example.needs_public_agents):
            run_commands(example)


@pytest.mark.slow
@pytest.mark.skipif(
    not all(AGENTS),
    reason="set HOOKEDMESA_PAIRS and HOOKEDMESA_FAILING to folders of RL Zoo agents, as "
    "TASK/ALGORITHM/TASK.zip",
)
@each_page([page for page in WRITTEN if any(e.needs_public_agents for e in examples(page))])
def test_examples_on_public_agents_run(page):
    for example in (each for each in examples(page) if each.needs_public_agents):
        for folder in set(PUBLIC_AGENT.findall(example.code)):
            _, algorithm, run = folder.split("/")
            places = (agents / run.removesuffix("_1") / algorithm for agents in AGENTS)
            shutil.copytree(next(filter(Path.exists, places)), folder, dirs_exist_ok=True)
        run_commands(example)


@pytest.mark.slow
def test_the_readme_leads_from_a_training_folder_to_a_repaired_file_that_passes():
    import onnx
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import CheckpointCallback

    model = PPO("MlpPolicy", "CartPole-v1", n_steps=512, batch_size=128, learning_rate=2e-3, seed=0)
    model.learn(4096, CheckpointCallback(2048, "logs"))
    # Its newest checkpoint leans to one side.
    model.policy.action_net.bias.data[1] += 2
    model.save("logs/rl_model_5000_steps.zip")
    printed = {}
    for example in (each for each in examples(README) if each.needs_public_agents):
        for words in (words[1:] for words in example.commands if words[0] == "hookedmesa"):
            env = [] if words[0] == "report" else ["--env", "CartPole-v1", "--max-steps", "100"]
            result = cli(*(PUBLIC_AGENT.sub("logs", word) for word in words), *env)
            assert result.exit_code == 0, result.output
            printed[words[0]] = " ".join(result.stdout.split())
    assert re.search("the pole falls|the cart leaves", printed["failures"])
    assert re.match("Passed: .* better than", printed["gate"])
    onnx.checker.check_model(next(Path().glob("*.onnx")))


def test_a_quote_must_have_the_printed_words_and_nearly_the_numbers():
    printed = "a beats b on return, -144\nagainst -162.\n─────\nIt arises where x < 0.773.\nSaved."
    assert not unprinted("a beats b on return, -145 against -162.\n...\nSaved.\n", printed)
    for wrong in ("b beats a", "return, 144", "x > 0.773", "x < 0.9", "-162. Saved", "Saved. Done"):
        assert unprinted(wrong, printed) == [wrong]


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)
    titles = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page(PAGES)
def test_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), (path, anchor)


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\(([^)#]+)", README.read_text(encoding="utf-8")))
    assert {page.relative_to(ROOT).as_posix() for page in PAGES[1:]} <= linked


def options_of(command):
    own = {name for each in command.params for name in (*each.opts, *each.secondary_opts)}
    return own.union(["--help"], *map(options_of, getattr(command, "commands", {}).values()))


@each_page(WRITTEN)
def test_the_options_that_prose_names_exist(page):
    whole = get_command(app)
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)
    for span in re.findall(r"`([^`]+)`", prose):
        first = span.removeprefix("hookedmesa ").split()[0]
        if first in whole.commands or first.startswith("--"):
            named = set(re.findall(r"(?<![\w-])--[a-z-]+", span))
            assert named <= options_of(whole.commands.get(first, whole)), span


def test_the_api_reference_is_that_of_the_docstrings():
    is_current = make_api.PAGE.read_text(encoding="utf-8") == make_api.page()
    assert is_current, "Run `make docs`."


@pytest.mark.parametrize("name", hookedmesa.__all__)
def test_a_public_name_is_in_the_reference_and_its_docstring_holds(name):
    assert name.lower() in anchors(make_api.PAGE)
    public = getattr(hookedmesa, name)
    assert public.__doc__
    if inspect.isfunction(public):
        for argument in inspect.signature(public).parameters:
            assert re.search(rf"\b{argument}\b", public.__doc__), argument


@pytest.mark.slow
@pytest.mark.parametrize("name", hookedmesa.__all__)
def test_the_examples_in_a_docstring_run(name):
    public = getattr(hookedmesa, name)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for example in doctest.DocTestFinder().find(public):
        assert not runner.run(example).failed
