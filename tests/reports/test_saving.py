"""Finished work reaches the disk, whoever else writes there and whatever fails to be drawn."""

import json
import math
import multiprocessing
import os
import signal
import sys
import threading
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pandas as pd
import pytest

from hookedmesa import HookedMesaPolicy, InputError, report, save_policy
from hookedmesa.files import SavedBeside, whole_file
from hookedmesa.reports.canvas import band, bars, panels, span_at_least
from hookedmesa.reports.document import Block, table
from hookedmesa.reports.manifest import check_output_folder, read_manifest
from hookedmesa.reports.markup import to_markdown
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import PolicyRecord, Run
from hookedmesa.reports.viewer.scenes import Episode, Scene, Topic, Trace
from tests.helpers import contents, random_policy

FORKS = multiprocessing.get_context("fork")


@dataclass
class Plain(Result):
    kind = "plain"
    name: str
    meeting: object = None

    def __post_init__(self):
        self.run = Run((PolicyRecord(self.name, source=self.name),), {"name": self.name})

    def tables(self):
        if self.meeting:
            self.meeting.wait(60)
        values = {"v": [1, math.nan, math.inf], "v_low": -math.inf, "v_high": [2, None, math.inf]}
        return {
            f"{n}.csv": pd.DataFrame({"policy": self.name, **values}, dtype=object)
            for n in range(2)
        }

    def describe(self):
        return [Block("lead", self.name), table("", ["policy"], [[self.name]])]

    def figures(self):
        return {}


def owner(folder):
    """The one name that all of a folder's files hold."""
    assert set(contents(folder)) == {"0.csv", "1.csv", "manifest.json", "reports/summary.json"}
    name = json.loads(Path(folder, "manifest.json").read_text())["settings"]["name"]
    assert all(name.encode() in content for content in contents(folder).values())
    return name


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("worker", [threading.Thread, FORKS.Process])
def test_saves_at_once_all_stay_whole(worker, overwrite):
    def save(name):
        try:
            where = Plain(name, meeting).save("runs/run", overwrite)
        except SavedBeside as error:
            where = error.path
        Path(name).write_text(str(where))

    if overwrite:
        Plain("earlier").save("runs/run")
    names, meeting = [f"writer-{n}" for n in range(4)], FORKS.Barrier(4)
    workers = [worker(target=save, args=[name]) for name in names]
    for each in workers:
        each.start()
    for each in workers:
        each.join()
    assert [owner(Path(name).read_text()) for name in names] == names
    assert len(list(Path("runs").iterdir())) == 4 and Path("runs/run").is_dir()


@pytest.mark.parametrize("obstacle", ["run", "run/notes.txt"])
def test_a_run_goes_beside_whatever_is_in_its_way(obstacle):
    Path(obstacle).parent.mkdir(exist_ok=True)
    Path(obstacle).write_text("mine")
    with pytest.raises(InputError, match="saved to") as refusal:
        Plain("late").save("run", overwrite=True)
    assert (owner(refusal.value.path), Path(obstacle).read_text()) == ("late", "mine")


def test_the_second_writer_of_a_file_writes_beside_it():
    target = Path("agent.onnx")
    with pytest.raises(SavedBeside) as refusal, whole_file(target, overwrite=False) as slow:
        slow.write_text("slow")
        with whole_file(target, overwrite=False) as quick:
            quick.write_text("quick")
    assert contents(".") == {target.name: b"quick", refusal.value.path.name: b"slow"}
    assert refusal.value.path.suffix == ".onnx"


@pytest.mark.slow
def test_a_save_that_is_killed_at_any_point_leaves_one_whole_run():
    def killed(folder, moment):
        def at_a_change(event, arguments):
            if event in ("os.rename", "os.remove", "os.rmdir") and next(changes) == moment:
                os.kill(os.getpid(), signal.SIGKILL)

        changes = count()
        sys.addaudithook(at_a_change)
        Plain("second").save(folder, overwrite=True)

    owners = []
    for moment in count():
        folder = Plain("first").save(f"run-{moment}")
        process = FORKS.Process(target=killed, args=[folder, moment])
        process.start()
        process.join()
        check_output_folder(folder, overwrite=True)
        owners.append(owner(folder))
        if process.exitcode != -signal.SIGKILL:
            break
    assert process.exitcode == 0
    assert owners == sorted(owners) and min(map(owners.count, ("first", "second"))) > 4


class Drawn(Plain):
    def figures(self):
        return {"first": self.draw, "second": self.draw}

    def draw(self):
        figure, (left, right) = panels(2, title=self.name)
        band(left, [0, 1, 2], self.to_frame(), "v", "red")
        bars(right, [self.name] * 3, self.to_frame(), "v")
        span_at_least(right, "x", math.inf)
        return figure

    @property
    def replays(self):
        return [self]

    def together(self, replays, options):
        trace = Trace(self.name, "", "", True, [[math.nan, math.inf]], [-math.inf])
        return [Topic(self.name, [Scene("", [], [Episode(self.name, "", "", 1)], 1, [trace])])]


@pytest.mark.filterwarnings("error")
def test_odd_names_and_numbers_reach_every_file():
    def refuse(constant):
        pytest.fail(f"{constant} is not JSON.")

    result = Drawn(os.fsdecode(b"caf\xe9\x1b"))
    page = report(result.save("run")).read_text(encoding="utf-8")
    assert page.count("<img") == 2 and 'id="scenes"' in page and len(page) < 300_000
    assert all("caf\\udce9\\x1b" in text for text in (page, repr(result), result._repr_html_()))
    saved = pd.read_csv("run/0.csv")
    assert saved["policy"][0].startswith("caf\\udce9") and saved["v"][2] == math.inf
    for path in Path("run").rglob("*.json"):
        json.loads(path.read_bytes(), parse_constant=refuse)
    assert read_manifest(Path("run")).run.names == [saved["policy"][0]]
    assert [cell["v"] for cell in result.to_dict()["cells"]] == [1, None, None]


@pytest.mark.parametrize(
    ("broken", "fault", "kept"),
    [
        ("figures", lambda: 1 / 0, {"episodes"}),
        ("figures", lambda: {"a": lambda: 1 / 0, "b": lambda: panels()[0]}, {"episodes", "b"}),
        ("together", lambda *_: sys.exit(), set()),
        ("together", lambda *_: 1 / 0, set()),
    ],
)
def test_what_cannot_be_drawn_costs_only_itself(broken, fault, kept, caplog):
    result = Drawn("the answer")
    vars(result).update({"figures": dict} | {broken: fault})
    page = report(result.save("run")).read_text()
    assert {path.stem for path in Path("run/reports").iterdir()} == kept | {"summary"}
    assert Path("run/0.csv").exists() and "the answer" in result._repr_html_()
    assert "could not be made" in page and "could not be made" in caplog.text


def test_a_policy_is_named_in_text_that_any_table_holds():
    file = os.fsdecode(b"caf\xe9.safetensors")
    save_policy(random_policy((4, 8, 2)), file)
    assert HookedMesaPolicy.from_pretrained(file).info.name == "caf\\udce9"


def test_underscores_around_a_name_are_no_emphasis_in_markdown():
    assert to_markdown([Block("text", "__main__:my_act")]) == "\\_\\_main\\_\\_:my_act\n"


def test_a_link_to_a_folder_that_is_not_there_yet_is_followed():
    Path("runs").symlink_to("scratch/runs")
    Path("files").symlink_to("scratch/files")
    Plain("linked").save("runs/run")
    with whole_file(Path("files/agent.onnx")) as staging:
        staging.write_text("whole")
    assert owner("scratch/runs/run") == "linked" and Path("scratch/files/agent.onnx").exists()
