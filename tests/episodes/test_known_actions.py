import pytest
import torch
from torch import nn

from hookedmesa import Gaussian, HookedMesaPolicy, Pair
from hookedmesa.analyses.diff.candidates import Clause, Inputs, Parts, Rule
from hookedmesa.analyses.diff.comparison import DiffPlan, comparing
from hookedmesa.analyses.pairs import prepare_pair
from hookedmesa.episodes import known_actions
from hookedmesa.episodes.runner import Runner
from tests.analyses.gap_kit import task

CONDITIONS = [
    Rule.of(Clause(0, True, 0)),
    Rule.of(Clause(1, True, 0)),
    Parts((0,), 2),
    Inputs((1,)),
]


def wide(seed):
    torch.manual_seed(seed)
    layers = nn.Linear(4, 512), nn.Tanh(), nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 2)
    return HookedMesaPolicy(nn.Sequential(*layers), head="tanh", distribution=Gaussian(0.1))


def hand_over(monkeypatch, pair, **options):
    """The scores of two like rounds, and how many rows the policies worked out in each."""
    trial, ready = prepare_pair(Pair.of(*pair), {"env": task(), "seeds": 8, "jobs": 1} | options)
    values, scores, rows = Runner.values, [], []

    def counting(runner, step, wanted):
        rows[-1] += sum(map(len, wanted.values()))
        return values(runner, step, wanted)

    with comparing(ready, trial, DiffPlan()) as compared, monkeypatch.context() as patch:
        patch.setattr(Runner, "values", counting)
        for _ in range(2):
            rows.append(0)
            runs = compared.bench.run([(each, range(8)) for each in CONDITIONS])
            scores += [each.scores.tolist() for each in runs]
    return scores, rows


@pytest.mark.parametrize("room", [2**16, 5])
def test_remembered_actions_save_work_and_change_no_score(monkeypatch, room):
    monkeypatch.setattr(known_actions, "MOST_OBSERVATIONS", room)
    scores, rows = hand_over(monkeypatch, (wide(0), wide(1)))
    monkeypatch.setattr(known_actions, "FEWEST_WEIGHTS", 2**30)
    plain_scores, plain_rows = hand_over(monkeypatch, (wide(0), wide(1)))
    assert scores == plain_scores
    assert rows[0] < plain_rows[0]
    assert (rows[1] == 0) == (room > 5)


def test_sampled_actions_are_not_remembered(monkeypatch):
    _, rows = hand_over(monkeypatch, (wide(0), wide(1)), sample=True)
    assert rows[1] == rows[0] > 0
