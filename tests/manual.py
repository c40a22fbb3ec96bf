"""The manual's examples, and the output that it quotes.

`python -m tests.manual FILE` holds the README's quote of the main job to that job's saved output.
"""

import math
import re
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
MAIN_JOB = ["hookedmesa", "patch", "--pair", "large-v3"]
_TOKEN = re.compile(r"(-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]\d+)?)|([^\W\d]+|[<>=%])")


class Example(NamedTuple):
    language: str
    code: str
    # The `text` block that follows it.
    quoted: str = ""

    @property
    def commands(self):
        lines = (shlex.split(line, comments=True) for line in self.code.splitlines())
        return [words for words in lines if words] if self.language == "bash" else []

    @property
    def is_main_job(self):
        return any(words[: len(MAIN_JOB)] == MAIN_JOB for words in self.commands)

    @property
    def needs_public_agents(self):
        return "rl-trained-agents/" in self.code


def examples(page):
    found = []
    text = page.read_text(encoding="utf-8")
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```", text, re.M | re.S):
        if language == "text" and found and found[-1].commands and not found[-1].quoted:
            found[-1] = found[-1]._replace(quoted=code)
        else:
            found.append(Example(language, code))
    return found


def _tokens(text):
    return [word or float(number.replace(",", "")) for number, word in _TOKEN.findall(text)]


def _alike(ours, theirs):
    if isinstance(ours, str) or isinstance(theirs, str):
        return ours == theirs
    # Another processor rounds differently, and episodes magnify that.
    return math.isclose(ours, theirs, rel_tol=0.05, abs_tol=0.02)


def unprinted(quoted, printed):
    """The passages of a quote that the output lacks. Spaces and rules do not count."""
    output = _tokens(printed)

    def occurs(words):
        starts = range(len(output) - len(words) + 1)
        return any(all(map(_alike, words, output[start:])) for start in starts)

    passages = re.split(r"^\.\.\.$", quoted, flags=re.M)
    return [passage.strip() for passage in passages if not occurs(_tokens(passage))]


if __name__ == "__main__":
    [main_job] = [each for each in examples(README) if each.is_main_job and each.quoted]
    if missing := unprinted(main_job.quoted, Path(sys.argv[1]).read_text(encoding="utf-8")):
        sys.exit("README.md quotes what the main job does not print:\n\n" + "\n...\n".join(missing))
