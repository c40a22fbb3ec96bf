"""What every command returns."""

import json
import math
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from rich.console import RenderableType


def plain(value: Any) -> Any:
    """`value` in JSON's own types. A table becomes its rows, and an undefined number None."""
    if isinstance(value, pd.DataFrame):
        return plain(value.to_dict("records"))
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def json_text(value: Any) -> str:
    return json.dumps(plain(value), indent=1, allow_nan=False) + "\n"


def _render() -> Any:
    from hookedmesa.reports import render

    return render


class Result(ABC):
    """`run` holds the policies, settings and notes, and goes into the saved manifest."""

    kind: ClassVar[str]
    float_format: ClassVar[str | None] = None
    run: dict[str, Any]

    @abstractmethod
    def tables(self) -> dict[str, pd.DataFrame]:
        """Every table by its file name, the main one first."""

    def other_files(self) -> dict[str, bytes]:
        """What `save` writes besides tables, pictures and the manifest."""
        return {}

    def to_frame(self) -> pd.DataFrame:
        return next(iter(self.tables().values())).copy()

    def findings(self) -> dict[str, Any]:
        """What `to_dict` holds besides the main table and the run's description."""
        return {}

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return dict(plain(self.run | {"cells": self.to_frame()} | self.findings()))

    def save(self, folder: str | Path, overwrite: bool = False) -> Path:
        """Write the run into a new or empty folder, whole or not at all."""
        return Path(_render().save(self, Path(folder), overwrite))

    def plot(self, name: str | None = None) -> "Figure":
        """The main figure, or the one that `save` would write as `reports/<name>.png`."""
        figure: Figure = _render().plot(self, name)
        return figure

    def __rich__(self) -> "RenderableType":
        renderable: RenderableType = _render().to_rich(self)
        return renderable

    def _repr_html_(self) -> str:
        return str(_render().to_html(self))

    def __repr__(self) -> str:
        return str(_render().to_text(self))
