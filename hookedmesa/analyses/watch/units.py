"""The units that the viewer traces."""

from collections.abc import Mapping, Sequence

from hookedmesa.errors import check_count, unknown_name
from hookedmesa.policy.hooked_policy import HookedMesaPolicy

ANY_UNIT = range(1024)
Units = Mapping[str, Sequence[int]]


def check_units(units: Units, policies: Sequence[HookedMesaPolicy]) -> None:
    """Each must be in at least one of the policies."""
    for site, chosen in units.items():
        widths = [policy.width(site) for policy in policies if site in policy.sites]
        if not widths:
            raise unknown_name("site", site, {name: 0 for each in policies for name in each.sites})
        for unit in chosen:
            check_count(f"A unit of {site}", unit, 0, max(widths) - 1)


def units_of(policy: HookedMesaPolicy, chosen: Units) -> dict[str, list[int]]:
    """Those of `chosen` that it has. Without a choice, those of its last hidden layer."""
    chosen = chosen or dict.fromkeys(policy.hidden_layers[-1:], ANY_UNIT)
    own = {
        site: [unit for unit in units if unit < policy.width(site)]
        for site, units in chosen.items()
        if site in policy.sites
    }
    return {site: units for site, units in own.items() if units}
