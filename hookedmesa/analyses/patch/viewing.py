"""The episodes that show a pair, and the rescue at its locus."""

from dataclasses import replace

import numpy as np

from hookedmesa.analyses.pairs import Pair
from hookedmesa.analyses.patch.findings import PatchFindings
from hookedmesa.analyses.watch.casting import by_seed, clearest_seed, each_alone, typical_replays
from hookedmesa.analyses.watch.replays import Replays
from hookedmesa.analyses.watch.take import Player
from hookedmesa.analyses.watch.units import ANY_UNIT
from hookedmesa.episodes.trial import Trial
from hookedmesa.interventions.donors import Live
from hookedmesa.interventions.intervention import Intervened, Intervention
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.stats.patching import AUDITED, RESCUE, Cell


def rescue_at(layer: str, pair: Pair, matched: HookedMesaPolicy) -> Intervened:
    """`matched` is the second policy, with its units in the order of the first one's."""
    rescue = [Intervention(layer, donor=Live(pair.protected))]
    return Intervened(matched, rescue, f"rescue at {layer}")


def replays_of(
    result: PatchFindings, pair: Pair, matched: HookedMesaPolicy, trial: Trial
) -> list[Replays]:
    measured, readout = result.measured, result.rules.readout
    if measured is None or trial.tape is None:
        return []
    trial, scores = replace(trial, readout=readout), (measured.protected, measured.collapsed)
    first, second = (own[readout] for own in scores)
    players = each_alone(pair.sides, pair.names, trial.seeds, (first, second))
    layer = result.audited.locus if result.audited else None
    if layer not in result.rules.hidden_layers or layer is None:
        return typical_replays(trial, players)
    rescued = measured.patched[Cell(AUDITED, layer, RESCUE)][readout]
    donor, driver = pair.names
    role = f"The rescue: {driver} plays, with {layer} computed by {donor} at every step."
    hybrid = replace(rescue_at(layer, pair, matched), name="hybrid")
    players.append(Player(hybrid, role, by_seed(trial.seeds, rescued), 0, marks=True))
    sign = np.sign((first - second).mean())
    clarity = np.minimum(sign * (first - second), sign * (rescued - second))
    chosen = clearest_seed(trial, players, clarity, "the hybrid closes the widest gap")
    return [Replays(pair.name, trial, players, *chosen, {layer: ANY_UNIT})]
