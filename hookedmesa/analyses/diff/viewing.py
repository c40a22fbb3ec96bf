"""The episodes that show a comparison, and its first finding."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from hookedmesa.analyses.diff.candidates import Candidate, Choices, Inputs, Layers, Parts, Rule
from hookedmesa.analyses.diff.comparison import Comparison
from hookedmesa.analyses.diff.confirm import Scored
from hookedmesa.analyses.diff.mixer import scrambled
from hookedmesa.analyses.diff.signals import Signals
from hookedmesa.analyses.diff.swaps import hybrids
from hookedmesa.analyses.watch.casting import by_seed, clearest_seed, each_alone, typical_seed
from hookedmesa.analyses.watch.replays import Replays
from hookedmesa.analyses.watch.take import Player
from hookedmesa.policy.step import Step


def both_alone(compared: Comparison) -> Replays:
    bench, words, baselines = compared.bench, compared.words, compared.baselines
    order, names = (compared.better, 1 - compared.better), (words.better, words.worse)
    scores = [baselines.readouts[side][words.readout] for side in order]
    players = each_alone(bench.sides, names, baselines.seeds, scores)
    chosen = typical_seed(bench.trial, players)
    if compared.is_real:
        gaps = bench.sign * (scores[0] - scores[1])
        chosen = clearest_seed(bench.trial, players, gaps, "the gap is widest")
    return Replays(" vs ".join(names), bench.trial, players, *chosen)


def _signal(signals: Signals, column: int, step: Step) -> float:
    return float(signals.table(step, [column])[0, column])


def _focused(replays: Replays, candidate: Candidate, signals: Signals) -> Replays:
    """With the traces that the candidate is about."""
    columns: dict[int, list[float]] = {}
    match candidate:
        case Parts(chosen):
            return replace(replays, focus={f"action {part}": [] for part in chosen})
        case Choices():
            return replace(replays, focus={"action": []})
        case Inputs():
            columns = {column: [] for column in candidate.columns[:4]}
        case Rule():
            for column, _, threshold in candidate.clauses:
                columns.setdefault(column, []).append(threshold)
            columns.pop(signals.step_column, None)
    labels = signals.labels
    return replace(
        replays,
        focus={labels[column]: levels for column, levels in columns.items()},
        cues={labels[column]: partial(_signal, signals, column) for column in columns},
    )


def _changed(compared: Comparison, scored: Scored, alone: Sequence[Player]) -> list[Player]:
    """The rescue; or, for an input, each policy with that input scrambled."""
    bench, words, candidate = compared.bench, compared.words, scored.candidate
    signals, phrase = bench.visits.signals, words.phrase(candidate)
    scores = [by_seed(compared.baselines.seeds, bench.sign * own) for own in scored.runs.scores]
    doubt = " This finding is not confirmed." * (not scored.confirmed)
    if isinstance(candidate, Inputs):
        bank = bench.visits.table[:, : signals.step_column]
        chosen = np.isin(range(bank.shape[1]), candidate.columns)[None]
        role = f"It is shown {phrase.condition} from random other states.{doubt}"
        sees = partial(scrambled, chosen=chosen, bank=bank)
        agents = [replace(each.agent, name=f"{each.agent.name}, scrambled") for each in alone]
        return [Player(agents[side], role, scores[side], side, sees=sees) for side in (0, 1)]
    role = f"{words.worse} plays, and hands over to {words.better} {phrase.place}."
    if isinstance(candidate, Parts):
        role = f"{words.worse} plays, and {words.better} sets {phrase.condition} at every step."
    if isinstance(candidate, Layers):
        role = f"{words.worse}, with {phrase.condition} from {words.better} at every step."
    rescue = hybrids(candidate, bench.sides, (words.better, words.worse), signals)["rescue"]
    return [
        Player(
            replace(rescue, name="hybrid"), f"The rescue: {role}{doubt}", scores[0], 1, marks=True
        )
    ]


def with_finding(compared: Comparison, scored: Scored) -> Replays:
    """Where nothing is confirmed, the seed is not picked to flatter the finding."""
    replays, effects = both_alone(compared), scored.effects(scored.runs)
    players = [*replays.players, *_changed(compared, scored, replays.players)]
    clarity, shows = scored.gaps, "the gap is widest"
    if scored.confirmed and isinstance(scored.candidate, Inputs):
        apart = effects[0] - effects[1]
        clarity, shows = apart * np.sign(apart.mean()), "their losses from scrambling differ most"
    elif scored.confirmed:
        clarity, shows = np.minimum(effects[0], scored.gaps), "the hybrid closes the widest gap"
    seed, why = clearest_seed(replays.trial, players, clarity, shows)
    replays = replace(replays, players=players, seed=seed, why=why)
    return _focused(replays, scored.candidate, compared.bench.visits.signals)
