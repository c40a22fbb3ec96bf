"""What the episode viewer of a run's page shows."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated

from hookedmesa_cli import parsing
from hookedmesa_cli.messages import note
from hookedmesa_cli.options import in_panel

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result

_SEEDS = "Seeds to show. By default, the worst, the typical and the clearest."
_UNITS = "Units to trace, such as net.3:5,17. It can repeat. By default, those that vary most."
_flag = partial(in_panel, "Episode viewer (see hookedmesa report)")


@dataclass(frozen=True)
class Watching:
    watch_seeds: Annotated[str | None, _flag("A,B", _SEEDS)] = None
    watch_units: Annotated[list[str] | None, _flag("SITE:A,B", _UNITS)] = None

    def checked(self, policies: Iterable[object]) -> Callable[["Result"], "Result"]:
        """Gives a result these options. A mistake in them ends the run before it starts, or
        else never."""
        from hookedmesa import HookedMesaPolicy, InputError
        from hookedmesa.analyses.watch.playback import check_units
        from hookedmesa.reports.viewer.scenes import ViewerOptions

        seeds = parsing.integers(self.watch_seeds, "--watch-seeds") or []
        units: dict[str, list[int]] = {}
        for text in self.watch_units or []:
            site, _, numbers = text.rpartition(":")
            if not site:
                raise InputError(f"--watch-units takes a site and units, as net.3:5, not {text!r}.")
            units.setdefault(site, []).extend(parsing.integers(numbers, "--watch-units") or [])
        choice = ViewerOptions.of(seeds, units)
        networks = [each for each in policies if isinstance(each, HookedMesaPolicy)]
        if all(network.knows_sites for network in networks):
            check_units(choice.units, networks)

        def apply(result: "Result") -> "Result":
            try:
                return result.watching(seeds=seeds, units=units) if seeds or units else result
            except InputError as error:
                note(f"--watch-seeds and --watch-units are left out. {error}")
                return result

        return apply
