"""The observations at which each feature is strongest, as a table and as pictures."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from jaxtyping import Float, Shaped
from torch import Tensor

from hookedmesa.analyses.features.watching import EXAMPLES, Example
from hookedmesa.envs.observed import is_image, labelled_channels, vectors
from hookedmesa.policy.sites import Site, image_unit_axis
from hookedmesa.policy.trees import Rows, leaves
from hookedmesa.reports.canvas import PINK, Figures, on_one_scale, panels, sheet

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

SHOWN, DRAWN_CHANNELS = 8, 24
# How many deviations from its usual value make a channel worth naming.
UNUSUAL = 1.0
_COLUMNS = Example._fields[:-1]


def _as_picture(frame: Shaped[Tensor, "..."]) -> Float[np.ndarray, "height width *colour"]:
    """Three channels are colours. Any others lie side by side, as a stack's frames do."""
    values = frame.double()
    if values.ndim > 2:
        planes = values.movedim(image_unit_axis(tuple(values.shape)), 0).flatten(0, -3)
        values = planes.movedim(0, -1) if len(planes) == 3 else planes[-4:].movedim(0, 1).flatten(1)
    return values.numpy()


@dataclass(frozen=True)
class Gallery:
    """`usual` and `deviation` are those of each channel that is no part of an image. `places` is
    the site's shape without its units."""

    examples: list[Example]
    channels: list[str]
    usual: Float[np.ndarray, " channel"]
    deviation: Float[np.ndarray, " channel"]
    places: tuple[int, ...]

    @staticmethod
    def of(
        examples: list[Example], site: Site, visited: Rows, names: Sequence[str] | None
    ) -> "Gallery":
        values = np.ma.masked_invalid(vectors(visited))
        usual, deviation = values.mean(axis=0).filled(np.nan), values.std(axis=0).filled(0)
        scale = np.where(deviation > 0, deviation, 1)
        labels = [label for label, _ in labelled_channels(visited, names).values()]
        places = tuple(np.delete(site.shape, site.unit_axis).tolist()) if site.shape else ()
        return Gallery(examples, labels, usual, scale, places)

    def by_feature(self) -> dict[int, list[Example]]:
        return {key: list(own) for key, own in groupby(self.examples, lambda each: each.feature)}

    def table(self) -> pd.DataFrame:
        rows = [(*each[:-1], *vectors(each.obs)[0]) for each in self.examples]
        return pd.DataFrame(rows, columns=[*_COLUMNS, *(f"obs: {c}" for c in self.channels)])

    def _scores(self, examples: list[Example]) -> Float[np.ndarray, "example channel"]:
        values = np.vstack([vectors(each.obs) for each in examples])
        scores = (values - self.usual) / self.deviation
        return np.asarray(np.nan_to_num(scores, posinf=1e6, neginf=-1e6))

    def traits(self, examples: list[Example]) -> str:
        """Up to two channels that are unusual, on the same side, in every one of `examples`."""
        scores = self._scores(examples)
        least = np.maximum(scores.min(axis=0), -scores.max(axis=0))
        return ", ".join(
            f"{'high' if scores[0, channel] > 0 else 'low'} {self.channels[channel]}"
            for channel in np.argsort(-least)[:2]
            if least[channel] >= UNUSUAL
        )

    def _draw_states(self, shown: dict[int, list[Example]]) -> "Figure":
        scores = np.vstack([self._scores(own) for own in shown.values()])
        drawn = np.sort(np.argsort(-np.abs(scores).mean(axis=0))[:DRAWN_CHANNELS])
        figure, (axes,) = panels(height=1.8 + 0.22 * len(drawn))
        image = axes.imshow(scores[:, drawn].T, cmap="RdBu_r", vmin=-3, vmax=3, aspect="auto")
        sizes = np.array([len(own) for own in shown.values()])
        axes.vlines(sizes.cumsum()[:-1] - 0.5, -0.5, len(drawn) - 0.5, color="black")
        axes.set_xticks(sizes.cumsum() - sizes / 2 - 0.5, [str(number) for number in shown])
        axes.set_yticks(range(len(drawn)), [self.channels[channel] for channel in drawn])
        axes.set(xlabel="feature", title="The states at which each feature is strongest")
        figure.colorbar(image, label="standard deviations\nfrom the usual value")
        return figure

    def _draw_frame(
        self, axes: "Axes", example: Example, part: int, picture: Float[np.ndarray, "..."]
    ) -> None:
        """A ring marks about where a convolution's feature peaked, on the last plane."""
        frame = leaves(example.obs)[part][0]
        axes.imshow(picture, cmap="gray", vmin=0, vmax=1)
        if len(self.places) == 2 and frame.ndim == 3:
            height, width = np.delete(frame.shape, image_unit_axis(tuple(frame.shape)))
            row, column = (np.array(divmod(example.place, self.places[1])) + 0.5) / self.places
            x, y = picture.shape[1] - (1 - column) * width, row * height
            axes.scatter([x - 0.5], [y - 0.5], 200, "none", edgecolors=PINK, linewidths=2)

    def _draw_frames(self, shown: dict[int, list[Example]], part: int) -> "Figure":
        frames = (leaves(each.obs)[part][0] for own in shown.values() for each in own)
        pictures = on_one_scale(list(map(_as_picture, frames)))
        height, width, *_ = pictures[0].shape
        figure = sheet(len(shown) * (0.45 + min(1.3, 1.3 * height / width)))
        grid = figure.subplots(len(shown), EXAMPLES, squeeze=False)
        for row, (number, own) in zip(grid, shown.items(), strict=True):
            for axes in row:
                axes.set_axis_off()
            for axes, each in zip(row, own, strict=False):
                self._draw_frame(axes, each, part, pictures.pop(0))
                axes.set_title(f"feature {number}\nseed {each.seed}, step {each.step}", fontsize=8)
        return figure

    def figures(self) -> Figures:
        shown = dict(list(self.by_feature().items())[:SHOWN])
        if not shown:
            return {}
        drawn: Figures = (
            {"feature-states": lambda: self._draw_states(shown)} if self.channels else {}
        )
        images = [n for n, part in enumerate(leaves(self.examples[0].obs)) if is_image(part)]
        if images:
            drawn["feature-frames"] = lambda: self._draw_frames(shown, images[0])
        return drawn
