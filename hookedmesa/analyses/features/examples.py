"""The observations at which each feature is strongest: finding, listing and drawing them."""

from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from hookedmesa.directions.dictionary import Dictionary
from hookedmesa.envs.observed import is_image, labelled_channels, vectors
from hookedmesa.envs.protocol import Batch
from hookedmesa.episodes.runner import Move
from hookedmesa.episodes.trial import Trial
from hookedmesa.episodes.watchers import Watcher
from hookedmesa.policy.sites import Site, image_unit_axis
from hookedmesa.policy.step import Step
from hookedmesa.policy.trees import Rows, leaves, mapped, take
from hookedmesa.reports.canvas import PINK, Figures, on_one_scale, panels, sheet

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

EXAMPLES, SHOWN, DRAWN_CHANNELS = 5, 8, 24
# Examples come from this many of the first episodes.
EXAMPLE_EPISODES = 256
_CODES_AT_ONCE = 2**22
# How many deviations from its usual value make a channel worth naming.
UNUSUAL = 1.0


def in_parts(values: Float[Tensor, "row place unit"], features: int) -> tuple[Tensor, ...]:
    return tuple(values.split(1 + _CODES_AT_ONCE // (values.shape[1] * max(1, features))))


class Example(NamedTuple):
    """`place` counts an image's positions row by row, or a sequence's tokens."""

    feature: int
    activation: float
    seed: int
    step: int
    place: int
    obs: Rows


class TopStates(Watcher):
    """For a single arm: the steps that excite each feature most, one to an episode."""

    def __init__(self, site: Site, dictionary: Dictionary, trial: Trial) -> None:
        self.site, self.sites, self.dictionary = site, [site.name], dictionary
        self.seeds = trial.seeds[:EXAMPLE_EPISODES]
        # For each episode and feature: its highest activation, and that one's step and place.
        self._peaks = torch.zeros(len(self.seeds), dictionary.size)
        self._steps, self._places = torch.zeros(2, *self._peaks.shape, dtype=torch.int64)
        # The observations of the leaders, by step and episode.
        self._seen: dict[int, Rows] = {}

    def _leaders(self) -> tuple[Int[Tensor, " leader"], Int[Tensor, " leader"]]:
        """Episodes and features. The sort is stable, so that a step never wins its place back."""
        peaks, rows = self._peaks.T.sort(dim=1, descending=True, stable=True)
        features, ranks = (peaks[:, :EXAMPLES] > 0).nonzero(as_tuple=True)
        return rows[features, ranks], features

    def before(self, step: Step, move: Move, batch: Batch) -> None:
        watched = (step.running & (step.rows < len(self.seeds))).nonzero()[:, 0]
        if not len(watched):
            return
        parts = in_parts(self.site.by_unit(move.kept[self.site.name])[watched], len(self._peaks.T))
        rows = step.rows[watched].cpu()
        found = [self.dictionary.encode(part).max(dim=1) for part in parts]
        peaks, places = (torch.cat(column).cpu() for column in zip(*found, strict=True))
        lower = peaks.float() <= self._peaks[rows]
        self._peaks[rows] = self._peaks[rows].where(lower, peaks.float())
        self._places[rows] = self._places[rows].where(lower, places)
        self._steps[rows] = self._steps[rows].where(lower, step.number)

        leaders = self._leaders()
        wanted = set((self._steps[leaders] * EXAMPLE_EPISODES + leaders[0]).unique().tolist())
        self._seen = {key: obs for key, obs in self._seen.items() if key in wanted}
        for row, index in zip(rows.tolist(), watched.tolist(), strict=True):
            if (key := step.number * EXAMPLE_EPISODES + row) in wanted:
                self._seen[key] = mapped(lambda p: p.to("cpu", copy=True), take(step.obs, [index]))

    def examples(self) -> list[Example]:
        """By feature, counted from 1, and then by falling activation."""
        at, found = self._leaders(), []
        columns = *at, self._peaks[at], self._steps[at], self._places[at]
        for row, feature, peak, step, place in zip(*(c.tolist() for c in columns), strict=True):
            obs = self._seen[step * EXAMPLE_EPISODES + row]
            found.append(Example(feature + 1, peak, self.seeds[row], step, place, obs))
        return found


def _as_picture(frame: Shaped[Tensor, "..."]) -> Float[np.ndarray, "height width *colour"]:
    """Three channels are colours. Any others lie side by side, as a stack's frames do."""
    values = frame.double()
    if values.ndim > 2:
        planes = values.movedim(image_unit_axis(tuple(values.shape)), 0).flatten(0, -3)
        values = planes.movedim(0, -1) if len(planes) == 3 else planes[-4:].movedim(0, 1).flatten(1)
    return values.numpy()


class Gallery:
    """The `examples`, beside the `visited` observations that say what is usual."""

    def __init__(
        self, examples: list[Example], site: Site, visited: Rows, names: Sequence[str] | None
    ) -> None:
        self.examples, values = examples, np.ma.masked_invalid(vectors(visited))
        self.channels = [label for label, _ in labelled_channels(visited, names).values()]
        self._usual, deviation = values.mean(axis=0).filled(np.nan), values.std(axis=0).filled(0)
        self._deviation = np.where(deviation > 0, deviation, 1)
        self._places: list[int] = list(np.delete(site.shape, site.unit_axis)) if site.shape else []

    def by_feature(self) -> dict[int, list[Example]]:
        return {key: list(own) for key, own in groupby(self.examples, lambda each: each.feature)}

    def table(self) -> pd.DataFrame:
        observed = [f"obs: {channel}" for channel in self.channels]
        rows = [(*each[:-1], *vectors(each.obs)[0]) for each in self.examples]
        return pd.DataFrame(rows, columns=[*Example._fields[:-1], *observed])

    def _scores(self, examples: list[Example]) -> Float[np.ndarray, "example channel"]:
        values = np.vstack([vectors(each.obs) for each in examples])
        scores = (values - self._usual) / self._deviation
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
        if len(self._places) == 2 and frame.ndim == 3:
            height, width = np.delete(frame.shape, image_unit_axis(tuple(frame.shape)))
            row, column = (np.array(divmod(example.place, self._places[1])) + 0.5) / self._places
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
        shown, drawn = dict(list(self.by_feature().items())[:SHOWN]), Figures()
        if shown and self.channels:
            drawn["feature-states"] = lambda: self._draw_states(shown)
        parts = leaves(self.examples[0].obs) if shown else []
        if images := [number for number, part in enumerate(parts) if is_image(part)]:
            drawn["feature-frames"] = lambda: self._draw_frames(shown, images[0])
        return drawn
