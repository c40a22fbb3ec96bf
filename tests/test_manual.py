"""The manual's examples are run, and its links and names are checked."""

import doctest
import inspect
import re
import shlex
from pathlib import Path

import pytest
from typer.main import get_command

import hookedmesa
from hookedmesa_cli.main import app
from tests.helpers import cli

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(
        r"^```(python|bash)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S
    )


def commands(block):
    lines = (shlex.split(line, comments=True) for line in block.splitlines())
    return [words[1:] for words in lines if words[:1] == ["hookedmesa"]]


@pytest.mark.parametrize(
    "name",
    [
        "README.md",
        "docs/tutorial.md",
        "docs/transformer-lens.md",
        "docs/own-policies.md",
        "docs/any-policy.md",
        "docs/environments.md",
        "docs/differences.md",
        "docs/tracing.md",
        "docs/directions.md",
        "docs/probes.md",
        "docs/steering-tutorial.md",
    ],
)
def test_examples_run(name):
    namespace, blocks = {}, examples(ROOT / name)
    assert blocks
    for language, block in blocks:
        if language == "python":
            exec(compile(block, name, "exec"), namespace)
        elif name != "README.md":  # Its command is the main job, which `make wheel-check` runs.
            for arguments in commands(block):
                result = cli(*arguments)
                assert result.exit_code == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_parse(page):
    for target in re.findall(r"\]\(([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists()
    for _, block in examples(page):
        for name, *arguments in commands(block):
            assert get_command(app).commands[name].make_context(name, arguments).params


def names_in_code(text):
    """Whole words in code spans and examples, where they are not another object's attribute."""
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.S))
    return set(re.findall(r"(?<![\w./-])[A-Za-z_]\w*(?![\w/-])", code))


def test_prose_and_parts_of_words_do_not_count_as_documentation():
    text = "A sweep of `rollouts`, `re.match(x)`, `--trace` and `diff(a)`."
    assert names_in_code(text) == {"rollouts", "re", "x", "diff", "a"}


@pytest.mark.parametrize("name", hookedmesa.__all__)
def test_a_public_name_is_in_the_manual_and_its_docstring_holds(name):
    assert any(name in names_in_code(page.read_text(encoding="utf-8")) for page in PAGES)
    public = getattr(hookedmesa, name)
    assert public.__doc__
    if inspect.isfunction(public):
        for argument in inspect.signature(public).parameters:
            assert re.search(rf"\b{argument}\b", public.__doc__), argument
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for example in doctest.DocTestFinder().find(public):
        assert not runner.run(example).failed
