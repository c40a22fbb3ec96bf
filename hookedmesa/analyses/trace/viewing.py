"""The episodes that show a corruption, and the circuit that undoes it."""

from collections.abc import Mapping, Sequence

import numpy as np

from hookedmesa.analyses.trace.bench import Bench, Restoration
from hookedmesa.analyses.watch.casting import by_seed, each_alone, edited_replays
from hookedmesa.analyses.watch.replays import Replays
from hookedmesa.analyses.watch.take import Player
from hookedmesa.interventions.donors import Live
from hookedmesa.interventions.intervention import Intervened


def replays_of(scored: Bench, circuit: Mapping[str, Sequence[int]]) -> list[Replays]:
    policy, trial, loss = scored.policy, scored.trial, scored.clean - scored.corrupted
    players = each_alone([policy], ["clean"], trial.seeds, [scored.clean])
    role = f"With {scored.corruption.description}. The channels below are the true ones."
    corrupted = Intervened(policy, scored.corrupting, "corrupted")
    players.append(Player(corrupted, role, by_seed(trial.seeds, scored.corrupted), 0))
    sign, shows = np.sign(loss.mean()), "the corruption changes most"
    clarity = sign * loss
    if circuit:
        restoration = Restoration.of((site, unit) for site in circuit for unit in circuit[site])
        [scores], arm = scored.scores([restoration]), restoration.interventions(Live(policy))
        restored = Intervened(policy, [*scored.corrupting, *arm], "restored")
        role = "Corrupted too, with the circuit's units given their clean values at every step."
        players.append(Player(restored, role, by_seed(trial.seeds, scores), 0))
        clarity = np.minimum(clarity, sign * (scores - scored.corrupted))
        shows = "the circuit undoes the largest loss"
    return edited_replays(trial, players, clarity, shows, circuit)
