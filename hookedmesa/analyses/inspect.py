"""`inspect`: what was understood of a policy?"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import pandas as pd

from hookedmesa.analyses.common import describe_policy
from hookedmesa.envs.teams import Members
from hookedmesa.episodes.trial import TrialOptions, prepare
from hookedmesa.formats.sources import PolicySource, load_policy
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import is_critics
from hookedmesa.reports.canvas import BLUE, Figures, panels
from hookedmesa.reports.document import Block, Suggestion, as_detail, listing, table
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_SHOWN = 18
_IN_VIEW = ("source", "normalizer", "head", "distribution", "environment")


@dataclass(frozen=True)
class Facts:
    """`memory` is how many numbers it carries from step to step. `parameters` are the actor's."""

    name: str
    format: str | None
    source: str | None
    sha256: str | None
    normalizer: str | None
    head: str
    distribution: str | None
    memory: int | None
    environment: str | None
    critic: bool
    parameters: int


def _table(title: str, points: pd.DataFrame) -> Block:
    rows = [
        (p.hook_point, p.module, p.shape, f"{p.parameters:,}", "yes" if p.hidden_layer else "")
        for p in points.itertuples()
    ]
    return table(title, ("hook point", "module", "shape", "parameters", "hidden layer"), rows)


@dataclass(frozen=True, repr=False)
class Inspection(Result):
    """What was understood of a policy: its `facts`, and a table of its `hook_points`."""

    kind = "inspect"
    run: Run
    facts: Facts
    hook_points: pd.DataFrame
    knows_environment: bool = False

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"hook-points.csv": self.hook_points}

    def findings(self) -> dict[str, object]:
        return asdict(self.facts) | {"hook_points": list(self.hook_points["hook_point"])}

    def _hook_point_tables(self) -> list[Block]:
        """In view, a long list is cut to the actor's, or even to its hidden layers."""
        points = self.hook_points
        if len(points) <= MOST_SHOWN:
            return [_table("", points)]
        shown = points[~points["hook_point"].map(is_critics)]
        if len(shown) > MOST_SHOWN and shown["hidden_layer"].any():
            shown = shown[shown["hidden_layer"]]
        shown = shown.head(MOST_SHOWN)
        title = f"{len(shown)} of {len(points)} hook points"
        return [_table(title, shown), *as_detail([_table("All hook points", points)])]

    def describe(self) -> list[Block]:
        facts, hidden = self.facts, int(self.hook_points["hidden_layer"].sum())
        parts = [f"{facts.parameters:,} parameters"]
        if hidden:
            parts.append("1 hidden layer" if hidden == 1 else f"{hidden} hidden layers")
        if facts.memory:
            parts.append(f"a memory of {facts.memory} numbers")
        if facts.critic:
            parts.append("a critic")
        lead = f"{facts.name} was read as {facts.format}, with {listing(parts)}."
        lines = [
            Block("text", f"{key}: {value}", detail=key not in _IN_VIEW)
            for key, value in asdict(facts).items()
            if value and key != "name"
        ]
        return [Block("lead", lead), *lines, *self._hook_point_tables(), *provenance(self.run)]

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        check = Suggestion("To check that it scores as it should", "eval")
        return [check] if self.knows_environment else []

    def _draw(self) -> "Figure":
        figure, [axes] = panels(height=1 + 0.22 * len(self.hook_points), title=self.facts.name)
        axes.barh(self.hook_points["hook_point"], self.hook_points["width"], color=BLUE)
        axes.invert_yaxis()
        axes.set(xlabel="units")
        return figure

    def figures(self) -> Figures:
        return {"widths": self._draw}


def _hook_points(policy: HookedMesaPolicy) -> pd.DataFrame:
    if not policy.knows_sites:
        unknown = {"module": "", "width": 0, "shape": "", "parameters": 0, "hidden_layer": False}
        return pd.DataFrame({"hook_point": name} | unknown for name in policy.hook_dict)
    return pd.DataFrame(
        {
            "hook_point": site.name,
            "module": site.module,
            "width": site.units,
            "shape": "×".join(map(str, site.shape)),
            "parameters": site.parameters,
            "hidden_layer": site.name in policy.wiring.hidden,
            "cuts": site.cuts,
        }
        for site in policy.sites.values()
    )


def inspect(policy: PolicySource, **options: Unpack[TrialOptions]) -> Inspection:
    """A policy's format, sites, normaliser and head.

    Args:
        policy: A bundled name, a file or a policy.
        **options: An `env` or `observations` to check it against, and to take shapes from.

    Example:
        >>> inspect("small-reward").facts.parameters
        4738
    """
    loaded = load_policy(policy)
    if any(value is not None for value in options.values()):
        _, [loaded] = prepare([loaded], options)
    described, notes = describe_policy(loaded), loaded.info.notes
    if not loaded.knows_sites:
        notes += ("The shapes of its sites depend on its observations, and it has seen none.",)
    if isinstance(loaded.net, Members):
        notes += (f"This counts a whole team, with a network for each of {len(loaded.net)}.",)
    facts = Facts(
        *(described.name, described.format, described.source, described.sha256),
        normalizer=described.normalizer,
        head=str(loaded.head),
        distribution=None if loaded.distribution is None else type(loaded.distribution).__name__,
        memory=None if loaded.memory is None else len(loaded.memory.initial),
        environment=None if loaded.info.environment is None else loaded.info.environment.id,
        critic=loaded.critic is not None,
        parameters=sum(weights.numel() for weights in loaded.net.parameters()),
    )
    run = Run((described,), {}, notes, loaded.info.inputs)
    is_placed = any((options.get("env"), facts.environment, loaded.info.tier))
    return Inspection(run, facts, _hook_points(loaded), is_placed)
