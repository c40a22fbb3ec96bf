"""The episodes that show an ablation."""

import numpy as np

from hookedmesa.analyses.watch.casting import Scores, by_seed, each_alone, edited_replays
from hookedmesa.analyses.watch.replays import Replays
from hookedmesa.analyses.watch.take import Player
from hookedmesa.episodes.trial import Trial
from hookedmesa.interventions.edits import Replace
from hookedmesa.interventions.intervention import Intervened


def replays_of(ablated: Intervened, trial: Trial, before: Scores, after: Scores) -> list[Replays]:
    """`ablated` has the name of its target."""
    [each], change = ablated.interventions, after - before
    players = each_alone([ablated.policy], ["unedited"], trial.seeds, [before])
    role = f"The ablation with the largest effect, at {each.site}."
    players.append(Player(ablated, role, by_seed(trial.seeds, after), 0))
    units = {each.site: each.edit.units or ()} if isinstance(each.edit, Replace) else {}
    clarity = change * np.sign(change.mean())
    return edited_replays(trial, players, clarity, "this ablation changes most", units)
