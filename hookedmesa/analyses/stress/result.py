"""What `stress` found, in words, JSON and pictures."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from hookedmesa.analyses.common import by_policy, is_named_after_its_task, table_of
from hookedmesa.analyses.failures.modes import Modes
from hookedmesa.analyses.stress.changes import Change
from hookedmesa.analyses.stress.search import Carriers, Direction
from hookedmesa.reports.canvas import COLOURS, Figures, band, legend_below, panels
from hookedmesa.reports.document import (
    Block,
    Suggestion,
    amounts,
    as_detail,
    listing,
    percent,
    share_with_interval,
    table,
)
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.stats.ratios import Estimate, Sample

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BY_NAME = ("mass", "friction", "damping", "push")
_TWO_SURFACES = (
    "MuJoCo gives a contact the larger friction of its two surfaces, so lowering one alone may "
    "change little or nothing: name both, as in friction.ground+foot."
)


def _is_one_surface(change: Change) -> bool:
    """Whether friction is lowered on the ground alone, which is part 0, or on others without it."""
    parts = change.only if change.name == "friction" and change.ends[0] < 1 else None
    return parts is not None and (len(parts) == 1 or 0 not in parts)


def _words(own: Direction) -> str:
    (near, far), size = own.interval, own.breaks_at
    if size is None:
        return f"{'holds to' if own.is_survived else 'unclear past'} {own.holds_to:g}"
    if not own.is_clear:
        return f"perhaps {size:g} [{near:g} or beyond]"
    return f"{size:g}" if near == far else f"{size:g} [{min(near, far):g}, {max(near, far):g}]"


def _ends(own: Direction) -> dict[str, object]:
    low, high = sorted(own.interval)
    ends = {"breaks_at": own.breaks_at, "breaks_at_low": low, "breaks_at_high": high}
    return ends | {"tested_to": own.sizes[-1]}


@dataclass(frozen=True)
class Limit:
    """How far one policy survives one change.

    Attributes:
        directions: The one in which it breaks sooner comes first.
        curves: For each of those, the readout at each size.
        is_idle: Whether it is an argument that changed no episode, as if another switches it on.
        modes: How its episodes fail at the size `failing_at`.
        failed_before: The share of unchanged episodes that fail.
    """

    policy: str
    change: Change
    directions: Sequence[Direction]
    curves: Sequence[pd.DataFrame]
    is_idle: bool
    carriers: Carriers | None = None
    modes: Modes | None = None
    failing_at: float | None = None
    failed_before: float | None = None

    @property
    def name(self) -> str:
        return self.change.label

    @property
    def breaks_at(self) -> float | None:
        return self.directions[0].breaks_at

    @property
    def carried_by(self) -> list[int | str]:
        """Channels and actions by number, and bodies and joints by name."""
        parts = self.carriers.parts if self.carriers else []
        return [self.change.parts[n] if self.change.name in _BY_NAME else n for n in parts]

    def words(self) -> str:
        first = self.directions[0]
        if self.change.variant is None:
            return _words(first)
        return "holds" if first.is_survived else "breaks" if first.is_clear else "unclear"

    def carried_words(self, most: int = 4) -> str:
        if self.carriers is None or len(self.change.only or self.change.parts) < 2:
            return ""
        if self.carriers.share is None:
            return "not narrowed"
        return listing([self.change.parts[n] for n in self.carriers.parts], most)

    def how_it_fails(self) -> str:
        if self.modes is None or self.failing_at is None or not self.modes.failed.any():
            return ""
        before = f" Unchanged, {percent(self.failed_before)} do." if self.failed_before else ""
        subject = "It then" if self.failing_at == self.breaks_at else f"At {self.failing_at:g}, it"
        if self.breaks_at is None:
            subject = f"Yet with {self.change.words(self.failing_at)}, it"
        return self.modes.sentence(subject) + before

    def to_json(self) -> dict[str, object]:
        found: dict[str, object] = {"policy": self.policy, "name": self.name}
        found |= _ends(self.directions[0]) | {"carried_by": self.carried_by}
        if self.carriers:
            found["carried_by_names"] = [self.change.parts[n] for n in self.carriers.parts]
            found["carried_at"] = self.carriers.size
            found |= self.carriers.share.columns("carried_share") if self.carriers.share else {}
        if modes := self.modes:
            found["failure"] = modes.criterion.to_json() | {
                "sentence": self.how_it_fails(),
                "at": self.failing_at,
                "rate": modes.failed.mean(),
                "modes": [modes.ending(mode) | {"share": mode.share} for mode in modes.found],
            }
        both = zip(self.directions, self.curves, strict=True)
        return found | {"directions": [_ends(own) | {"curve": curve} for own, curve in both]}


def _outlasts(first: Limit, second: Limit) -> bool:
    """Whether one clearly holds, in every direction, at a size where the other clearly breaks."""
    distance = first.change.distance
    broken = [distance(own.interval[1]) for own in second.directions if own.is_clear]
    return bool(broken) and all(
        own.is_survived or (own.low >= 0 and distance(own.holds_to) >= min(broken))
        for own in first.directions
    )


@dataclass(frozen=True, repr=False)
class StressResult(Result):
    """`changes` has each policy's limits, its weakest first. `maps` has any crossing, by policy."""

    kind = "stress"
    run: Run
    env_name: str
    readout: str
    direction: int
    tolerance: float
    unchanged: Mapping[str, Sample]
    changes: Sequence[Limit]
    skipped: Mapping[str, str]
    maps: Mapping[str, pd.DataFrame]
    steps: int

    def _of(self, policy: str) -> list[Limit]:
        return [each for each in self.changes if each.policy == policy]

    def _weakest(self, policy: str, subject: str) -> str:
        first, *others = own = self._of(policy)
        if first.breaks_at is None or not first.directions[0].is_clear:
            unclear = [e.name for e in own if not all(d.is_survived for d in e.directions)]
            doubt = f" More seeds are needed to be sure of {listing(unclear)}." if unclear else ""
            # A score near its floor has too little left to lose, however often the policy fails.
            ways = (each.how_it_fails() for each in own if each.breaks_at is None)
            doubt += next((f" {how}" for how in ways if how), "")
            tried = listing([each.name for each in own], 12)
            breaks = "clearly breaks" if unclear else "breaks"
            return f"Nothing that was tried {breaks} {subject} on {self.env_name}: {tried}.{doubt}"
        at_break = first.curves[0].set_index("size")["mean"][first.breaks_at]
        before, after = amounts(float(self.unchanged[policy].mean()), float(at_break))
        opening = f"The weakest spot of {subject} is {first.name}: it"
        opening = opening if others else subject.replace("the policy", "The policy")
        size = f"{first.change.words(first.breaks_at)} {first.words().partition(' ')[2]}".strip()
        parts = [
            f"{opening} breaks with {size}, where its {self.readout} goes from {before} to {after}."
        ]
        if first.carriers and first.carriers.share:
            share = first.carriers.share
            part = "all" if share.low > 0.95 else share_with_interval(share.columns("s"), "s")
            parts.append(f"The change gives {part} of its loss on {first.carried_words()} alone.")
        return " ".join([*parts, first.how_it_fails()]).strip()

    def _survivors(self) -> dict[str, str | None]:
        """For each change, the policy that clearly survives more of it than all the others."""
        found: dict[str, str | None] = {}
        for name in dict.fromkeys(each.name for each in self.changes):
            own = [each for each in self.changes if each.name == name]
            best = (a for a in own if own[1:] and all(a is b or _outlasts(a, b) for b in own))
            found[name] = next((each.policy for each in best), None)
        return found

    @property
    def sentence(self) -> str:
        idle = [*dict.fromkeys(each.name for each in self.changes if each.is_idle)]
        said = [] if all(each.is_idle for each in self.changes) else [self._answer()]
        if idle:
            asked = "does another argument switch it on?"
            said.append(f"{listing(idle)} changed no episode at all: {asked}")
        if any(_is_one_surface(each.change) for each in self.changes):
            said.append(_TWO_SURFACES)
        return " ".join(said)

    def _answer(self) -> str:
        [first, *others] = self.unchanged
        if not others:
            is_task = is_named_after_its_task(first, self.run)
            return self._weakest(first, "the policy" if is_task else first)
        survivors = self._survivors()
        won = {p: [name for name in survivors if survivors[name] == p] for p in self.unchanged}
        claims = [f"{p} survives more {listing(won[p], 12)}." for p in won if won[p]]
        means = {policy: float(own.mean()) for policy, own in self.unchanged.items()}
        best = max(means, key=lambda policy: self.direction * means[policy])
        for p in filter(won.get, won):
            if abs(means[best] - means[p]) > self.tolerance * abs(means[best]):
                own, top = amounts(means[p], means[best])
                lower = f"its unchanged {self.readout} is {own}, against {top} for {best}"
                claims.append(f"But {p} is held to a worse score: {lower}.")
        return " ".join(claims) or "No policy clearly survives more of any change than the rest."

    def _row(self, limit: Limit) -> dict[str, object]:
        others = limit.directions[1:]
        return {
            "change": limit.name,
            "breaks at [95%]": limit.words(),
            "the other way": _words(others[0]) if others else "",
            "carried by": limit.carried_words(2),
        }

    def _compared(self) -> Block:
        cells = {(each.name, each.policy): each.words() for each in self.changes}
        rows = [
            (name, *(cells.get((name, policy), "") for policy in self.unchanged), best or "")
            for name, best in self._survivors().items()
        ]
        return table("Where each breaks [95%]", ("change", *self.unchanged, "survives more"), rows)

    def _notes(self) -> Iterator[str]:
        means = listing([amounts(float(own.mean()))[0] for own in self.unchanged.values()])
        yield (
            f"To break is to lose over {percent(self.tolerance)} of the size of the unchanged "
            f"{self.readout}, which is {means}. Changes are ranked against an ordinary mismatch, "
            "such as a step of delay or 10% more mass."
        )
        for why in dict.fromkeys(self.skipped.values()):
            names = [name for name in self.skipped if self.skipped[name] == why]
            yield f"Skipped {listing(names)}: {why}."

    def _map_sentence(self, policy: str) -> str:
        cells = self.maps[policy]
        x, y = cells.columns[:2]
        own = {each.name: each.change for each in self._of(policy)}
        far = {axis: cells[axis].map(own[axis].distance) / own[axis].ordinary for axis in (x, y)}
        seeds = f"on at least {cells['seeds'].min()} seeds each"
        if not (jointly := cells["only_together"]).any():
            return f"On the map of {policy}, {seeds}, no two sizes clearly break it only together."
        mildest = cells[jointly].iloc[int((far[x] + far[y])[jointly].argmin())]
        both = " with ".join(own[axis].words(mildest[axis]) for axis in (x, y))
        return (
            f"On the map of {policy}, {jointly.sum()} of {len(cells)} pairs of sizes break it, "
            f"{seeds}, though each size holds alone. The mildest is {both}."
        )

    def describe(self) -> list[Block]:
        blocks, several = [Block("lead", self.sentence)], len(self.unchanged) > 1
        blocks += [self._compared()] if several else []
        for policy in self.unchanged:
            own = table_of(policy if several else "", list(map(self._row, self._of(policy))))
            weakest = Block("text", self._weakest(policy, policy))
            blocks += [weakest, *as_detail([own])] if several else [own]
        blocks += [Block("text", self._map_sentence(policy)) for policy in self.maps]
        ways = [
            {"policy": each.policy if several else "", "change": each.name, "how": how}
            for each in self.changes
            if (how := each.how_it_fails())
        ]
        meanings = dict.fromkeys(e.modes.criterion.meaning for e in self.changes if e.modes)
        rest = [table_of("How it then fails", ways)] if ways else []
        rest += [Block("note", meaning) for meaning in meanings]
        notes = [Block("note", note) for note in self._notes()]
        return [*blocks, *notes, *provenance(self.run), *as_detail(rest)]

    def tables(self) -> dict[str, pd.DataFrame]:
        columns = ["policy", "name", "breaks_at", "breaks_at_low", "breaks_at_high", "tested_to"]
        limits = pd.DataFrame([each.to_json() for each in self.changes])[columns]
        limits["carried_by"] = ["+".join(map(str, each.carried_by)) for each in self.changes]
        curves = (
            pd.DataFrame({"policy": each.policy, "name": each.name, **curve})
            for each in self.changes
            for curve in each.curves
        )
        maps = {"map.csv": by_policy(self.maps)} if self.maps else {}
        return {"changes.csv": limits, "curves.csv": pd.concat(curves, ignore_index=True)} | maps

    def findings(self) -> dict[str, object]:
        found: dict[str, Any] = {"sentence": self.sentence, "readout": self.readout}
        found["unchanged"] = {name: own.mean() for name, own in self.unchanged.items()}
        found["changes"] = [each.to_json() for each in self.changes]
        found |= {"survives_more": self._survivors()} if len(self.unchanged) > 1 else {}
        found |= {"map": by_policy(self.maps)} if self.maps else {}
        return found | {"tolerance": self.tolerance, "skipped": self.skipped, "steps": self.steps}

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        weakest, is_network = self.changes[0], self.run.policies[0].fingerprint is not None
        if weakest.failing_at is None or not (is_network and weakest.directions[0].is_clear):
            return []
        change, entry = weakest.change, weakest.name
        if change.variant is None:
            entry += "={:g}:{:g}".format(*sorted((change.unchanged, weakest.failing_at)))
        return [Suggestion("To mend it for that range", "repair", options=("--changes", entry))]

    def _draw_curves(self) -> "Figure":
        names = list(dict.fromkeys(each.name for each in self.changes))
        size = (2.1, 1.75) if len(names) > 4 else (3.2, 2.4)
        title = f"Mean {self.readout} as each change grows"
        figure, all_axes = panels(len(names), *size, title=title)
        for limit in self.changes:
            axes, change = all_axes[names.index(limit.name)], limit.change
            colour = COLOURS[list(self.unchanged).index(limit.policy) % len(COLOURS)]
            mean, curves = self.unchanged[limit.policy].mean(), list(limit.curves)
            if change.start == change.unchanged and not change.is_argument:
                origin = {"size": change.start, **Estimate(mean, mean, mean).columns("mean")}
                curves.append(pd.DataFrame([origin]))
            rows = pd.concat(curves).sort_values("size")
            label = limit.policy if len(self.unchanged) > 1 else ""
            band(axes, rows["size"], rows, "mean", colour, markersize=3, label=label)
            level = mean - self.direction * self.tolerance * abs(mean)
            axes.axhline(level, color=colour, linestyle=":", linewidth=1)
            marked = rows[rows["size"].isin([own.breaks_at for own in limit.directions])]
            axes.plot(marked["size"], marked["mean"], "kx", label="breaks here")
            axes.set(xlabel=limit.name)
            if change.is_factor and change.ends[0] > 0 and np.ptp(np.log(rows["size"])) > 1.4:
                axes.set_xscale("log", base=2)
                axes.xaxis.set_major_formatter(lambda size, _: f"{size:g}")
            elif axes.get_xscale() != "log":
                axes.locator_params("x", nbins=3, integer=change.is_whole)
        all_axes[0].plot([], [], "k:", linewidth=1, label="the tolerance")
        for axes in all_axes[1:]:
            axes.sharey(all_axes[0])
        all_axes[0].autoscale(axis="y")
        legend_below(figure, 3)
        return figure

    def _draw_maps(self) -> "Figure":
        title = f"Loss of {self.readout} under both changes; a cross where it breaks"
        figure, all_axes = panels(len(self.maps), height=4.0, title=title)
        for axes, (policy, cells) in zip(all_axes, self.maps.items(), strict=True):
            x, y = cells.columns[:2]
            loss, breaks = (cells.pivot(index=y, columns=x, values=v) for v in ("loss", "breaks"))
            image = axes.imshow(loss.clip(lower=0), cmap="Oranges", origin="lower", aspect="auto")
            figure.colorbar(image)
            axes.plot(*np.nonzero(breaks.to_numpy(bool))[::-1], "kx")
            axes.set_xticks(range(loss.shape[1]), [f"{size:g}" for size in loss.columns])
            axes.set_yticks(range(loss.shape[0]), [f"{size:g}" for size in loss.index])
            axes.set(xlabel=x, ylabel=y, title=policy if len(self.maps) > 1 else "")
        return figure

    def figures(self) -> Figures:
        return ({"map": self._draw_maps} if self.maps else {}) | {"curves": self._draw_curves}
