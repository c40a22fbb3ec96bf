"""What every command returns."""

import copy
import io
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import pandas as pd
from rich.console import RenderableType

from hookedmesa.csv_files import csv_text
from hookedmesa.errors import InputError, printable, unknown_name
from hookedmesa.files import MANIFEST
from hookedmesa.reports import markup
from hookedmesa.reports.canvas import Figures, drawn
from hookedmesa.reports.document import Block, Suggestion
from hookedmesa.reports.json_text import json_text, plain
from hookedmesa.reports.manifest import SUMMARY_FILE, build_manifest, present_run, write_run
from hookedmesa.reports.page import in_notebook
from hookedmesa.reports.run import Run
from hookedmesa.reports.viewer.scenes import SCENES_FILE, Replayable, ViewerOptions, replayed

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@contextmanager
def _left_out_on_failure(what: str, notes: list[Block]) -> Iterator[None]:
    """The work is done by now, and no picture is worth its tables and its answer."""
    try:
        yield
    # The viewer runs the user's environment again.
    except (Exception, SystemExit) as error:
        notes.append(Block("note", f"{what} could not be made: {type(error).__name__}: {error}"))
        logging.getLogger("hookedmesa").warning(printable(notes[-1].text))


class Result(ABC):
    """What every analysis returns. It shows itself when printed, and in a notebook.

    A subclass gives the tables, words and figures.
    """

    # The command's name in the manifest.
    kind: ClassVar[str]
    float_format: ClassVar[str | None] = None
    run: Run
    _viewing = ViewerOptions()

    @abstractmethod
    def tables(self) -> dict[str, pd.DataFrame]:
        """Every table by its file name, the main one first."""

    @abstractmethod
    def describe(self) -> list[Block]:
        """What it says, for a terminal, a notebook and a page alike."""

    @abstractmethod
    def figures(self) -> Figures:
        """A function that draws each figure, by name, the main one first."""

    def findings(self) -> dict[str, object]:
        """What `to_dict` holds besides the main table and the run's description."""
        return {}

    def about(self) -> dict[str, object]:
        """The run's description, for `to_dict` and the manifest."""
        return self.run.to_json()

    def other_files(self) -> dict[str, bytes]:
        """What `save` writes besides tables, pictures and the manifest."""
        return {}

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        """What to run next. `folder` is where the run was saved, if it was."""
        return []

    def details(self) -> str:
        """What `--details` prints: the short view that `print(result)` gives, then the rest."""
        return markup.to_text(self.describe(), details=True)

    @property
    def replays(self) -> Sequence[Replayable]:
        """The episodes that the viewer shows."""
        return []

    def watching(
        self, *, seeds: Iterable[int] = (), units: Mapping[str, Iterable[int]] | None = None
    ) -> Self:
        """The same result, whose viewer shows other seeds or units, in a notebook and once saved.

        Args:
            seeds: Up to 8. By default, the worst, the typical and the clearest.
            units: Up to 32, by site, such as `{"net.3": [5, 17]}`. By default, those of each
                policy that vary most.
        """
        options, other = ViewerOptions.of(seeds, units or {}), copy.copy(self)
        if not self.replays:
            raise InputError("This result has no episodes to watch.")
        for each in self.replays:
            each.check(options)
        vars(other)["_viewing"] = options
        return other

    def to_frame(self) -> pd.DataFrame:
        """The main table."""
        return next(iter(self.tables().values())).copy()

    def to_dict(self) -> Any:
        """What `--json` prints."""
        return plain(self.about() | {"cells": self.to_frame()} | self.findings())

    def plot(self, name: str | None = None) -> "Figure":
        """The main figure, or the one that `save` would write as `reports/<name>.png`."""
        figures = self.figures()
        if not figures:
            raise InputError("This result has nothing to plot.")
        if name is not None and name not in figures:
            raise unknown_name("figure", name, figures)
        return drawn(figures[name or next(iter(figures))])

    def _pictures(self, notes: list[Block]) -> dict[str, bytes]:
        files = {}
        with _left_out_on_failure("The pictures", notes):
            for name, draw in self.figures().items():
                with _left_out_on_failure(f"{name}.png", notes), io.BytesIO() as stream:
                    drawn(draw).savefig(stream, format="png", metadata={"Software": None})
                    files[f"reports/{name}.png"] = stream.getvalue()
        with _left_out_on_failure("The episode viewer", notes):
            if scenes := replayed(self.replays, self._viewing):
                files[SCENES_FILE] = scenes.encode()
        return files

    def _files(self) -> dict[str, bytes]:
        # A file name that is not UTF-8 is written with codes, as the terminal shows it.
        files = {
            name: csv_text(table, self.float_format).encode()
            for name, table in self.tables().items()
        }
        blocks = [*self.describe()]
        files |= self.other_files() | self._pictures(blocks)
        files[SUMMARY_FILE] = json_text(blocks).encode()
        manifest = build_manifest(self.kind, self.about(), list(files))
        return files | {MANIFEST: json_text(manifest).encode()}

    def save(self, folder: str | Path, overwrite: bool = False) -> Path:
        """Write the run into a folder, whole or not at all.

        Args:
            folder: A new or empty one. If it is taken, the run is saved beside it, and an
                `InputError` says where.
            overwrite: Whether it may hold an earlier run, other than this run's own input.
        """
        present = present_run(Path(folder))
        write_run(Path(folder), self._files(), present if overwrite else None, self.run.inputs)
        return Path(folder)

    def __rich__(self) -> RenderableType:
        return markup.to_rich(self.describe())

    def _repr_html_(self) -> str:
        blocks, scenes = [*self.describe()], ""
        with _left_out_on_failure("The episode viewer", blocks):
            scenes = replayed(self.replays, self._viewing)
        return markup.with_viewer(blocks, in_notebook(scenes) if scenes else "")

    def __repr__(self) -> str:
        return markup.to_text(self.describe())
