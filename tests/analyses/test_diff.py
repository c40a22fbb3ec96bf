from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from hookedmesa import Gaussian, HookedMesaPolicy, InputError, Pair, diff, evaluate, rollout
from hookedmesa.analyses.diff.comparison import DiffPlan, comparing
from hookedmesa.analyses.diff.confirm import confirm
from hookedmesa.analyses.diff.hybrids import Inputs, Schedule, swappable_layers
from hookedmesa.analyses.diff.result import DiffResult
from hookedmesa.analyses.diff.search import Search
from hookedmesa.analyses.pairs import prepare_pair
from hookedmesa.analyses.rules import Clause, Rule
from hookedmesa.policy.info import PolicyInfo
from hookedmesa.policy.variants import with_weights
from tests.analyses.gap_kit import QUICK, STEPS, Echo, Lit, Pick, chain, task, written, wrong_where
from tests.helpers import normal


def in_a_corner(obs, clock):
    return (obs[:, [2]] < -0.2) & (obs[:, [3]] >= 0.1)


def never_two(output, obs, clock):
    return output + 9 * (output.argmax(dim=1, keepdim=True) == 2) * torch.eye(3)[0]


def edges(finding):
    return {(c.get("channel", c.get("name")), c["op"]): c["threshold"] for c in finding["rule"]}


FLAWS = {
    "region": (lambda: wrong_where(in_a_corner), Echo, {}),
    "time": (
        lambda: wrong_where(lambda obs, clock: (clock >= 3) & (clock <= 5), memory=True),
        *(Echo, {"steps": [3, 5]}),
    ),
    "action": (
        lambda: written(lambda out, obs, clock: out * torch.tensor([1, 0.2])),
        *(Echo, {"actions": [1]}),
    ),
    "action, discrete": (lambda: written(never_two, discrete=True), Pick, {"actions": [0, 2]}),
    "weights": (lambda: chain((1, 0.3, 1)), Echo, {"layers": ["net.2"]}),
}


@pytest.fixture(scope="module", params=FLAWS)
def flawed(request):
    build, env, where = FLAWS[request.param]
    sound = written(discrete=True) if env is Pick else chain()
    result = diff((build(), sound), env=task(env), **QUICK)
    return request.param.partition(",")[0], where, task(env), build(), result


def test_a_planted_flaw_leads_and_carries_the_whole_gap(flawed):
    kind, where, *_, result = flawed
    found = result.to_dict()
    first = found["findings"][0]
    assert (found["call"], found["better"], first["kind"]) == ("localized", 1, kind)
    assert first["confirmed"] and first["sentence"] in found["sentence"]
    assert {key: first[key] for key in where} == where
    assert [first["rescue"], first["break"]] == pytest.approx([1, 1], abs=0.08)
    assert first["control"] == pytest.approx(first["share"], abs=0.15)
    assert found["episodes"] <= found["budget"] == QUICK["budget"]
    if kind == "region":
        assert edges(first) == pytest.approx({(2, "<"): -0.2, (3, ">="): 0.1}, abs=0.03)


def test_every_hybrid_gives_its_findings_score(flawed):
    *_, env, worse, result = flawed
    assert result.hybrids
    for place in result.hybrids:
        finding = result.found[place]
        seeds = range(10000, 10000 + finding.seeds)
        # The sound policy's return is 0.
        lowest = evaluate(worse, env=env, seeds=seeds).readouts["return"].mean()
        rescued = evaluate(result.hybrid(place), env=env, seeds=seeds).readouts["return"].mean()
        broken = rollout(result.hybrid(place, "break"), seeds, env=env).readouts["return"].mean()
        scores = [finding.scores[name].value for name in ("rescue", "break")]
        assert [1 - rescued / lowest, broken / lowest] == pytest.approx(scores, abs=1e-4)


def test_a_result_is_drawn_and_comes_back_from_its_json(flawed):
    *_, result = flawed
    assert "gap closed" in result.plot().axes[-1].get_xlabel()
    again = DiffResult.from_json(result.to_dict())
    assert (again.to_dict(), repr(again)) == (result.to_dict(), repr(result))


@pytest.mark.slow
def test_an_ignored_channel_is_found():
    ignoring = written(lambda out, obs, clock: out * torch.tensor([1, 0]))
    result = diff((written(), ignoring), env=task(), channel_names=list("abcd"), **QUICK)
    [finding] = [each for each in result.found if each.kind == "input"]
    assert (finding.confirmed, finding.where["channels"]) == (True, [1])
    assert finding.sentence.startswith("policy A relies more on b than policy B")
    assert not finding.where["had_more_to_lose"]
    assert finding.scores["worse_loss"].value == pytest.approx(0, abs=1e-6)
    assert "reward_second" in repr(result) and "reward_first" not in repr(result)
    with pytest.raises(InputError, match="no hybrid"):
        result.hybrid(result.found.index(finding))


@pytest.fixture(scope="module")
def timid():
    """A policy that is a little worse in every state, on every channel and in every action."""
    return written(), written(lambda out, obs, clock: out - 0.3 * out.sign())


def compare(pair):
    trial, ready = prepare_pair(Pair.of(*pair), {"env": task(), "seeds": 32})
    return comparing(ready, trial, DiffPlan(3000))


@pytest.mark.slow
def test_a_gap_that_is_everywhere_is_placed_nowhere(timid):
    result = diff(timid, env=task(), **QUICK)
    assert not any(finding.confirmed and finding.carries > 0.7 for finding in result.found)
    with compare(timid) as compared:
        idle = [Rule.of(Clause(column, True, edge)) for column in (2, 3) for edge in (-0.5, 0.3)]
        scored = confirm(compared, [*idle, Inputs((0, 1))], 1500)
    assert [each.confirmed for each in scored[:4]] == [False] * 4
    assert scored[4].had_more_to_lose
    assert all(each.estimates()["rescue"].low > 0 for each in scored[:4])


@pytest.mark.slow
def test_one_direction_alone_confirms_nothing():
    class Fussy(Echo):
        """It pays for steady actions: any mixing of two policies does harm."""

        def errors(self, action):
            last, self.last = getattr(self, "last", action[0]), action[0]
            return 9.0 * (last != action[0]), float(abs(action[0]) + self.seen[0] / 10)

    pair = [written(lambda out, obs, clock, to=to: 0 * out + to) for to in (0, 0.5)]
    result = diff(tuple(pair), env=task(Fussy), **QUICK)
    assert not any(each.confirmed for each in result.found if each.kind in ("region", "time"))


def test_the_control_has_a_findings_share_and_run_lengths(timid):
    with compare(timid) as compared:
        hybrids, seeds, time = compared.hybrids, list(range(200)), 4
        [window] = hybrids.run([(Rule.of(Clause(time, False, 2), Clause(time, True, 6)), seeds)])
        [control] = hybrids.run([(Schedule(*window.held), seeds)])
    held = control.held[0].reshape(len(seeds), STEPS)
    assert [*control.shares(), *window.shares()] == pytest.approx([4 / STEPS] * 4)
    assert (held != np.roll(held, 1, axis=1)).sum(axis=1).tolist() == [2] * len(seeds)
    assert held.mean(axis=0) == pytest.approx(4 / STEPS, abs=0.12)


def test_a_rules_share_of_all_seeds_is_told_from_a_few():
    class Steady(Echo):
        """The last channel keeps its value for the whole episode."""

        def reset(self, *, seed=None, options=None):
            self.level = seed % 8 / 4 - 0.9
            return super().reset(seed=seed)

        def observe(self):
            super().observe()[3] = self.level
            return self.seen

    pair = Pair.of(written(), wrong_where(lambda obs, clock: obs[:, [3]] >= 0))
    trial, ready = prepare_pair(pair, {"env": task(Steady), "seeds": 8})
    rule = Rule.of(Clause(3, False, 0))
    with comparing(ready, trial, DiffPlan(5120)) as compared:
        search = Search(compared.hybrids, compared.searched, 100)
        search.race.finish(search.race.heat([rule], 6, 1))
    assert search.ranking.guesses[rule][2] == pytest.approx(0.5, abs=0.04)


def test_no_seed_is_both_searched_and_scored(timid):
    trial, ready = prepare_pair(Pair.of(*timid), {"env": task(), "seeds": range(29990, 30010)})
    with comparing(ready, trial, DiffPlan()) as compared:
        compared.alone(compared.fresh[:200])
    assert len({*compared.searched, *compared.seeds}) == len(compared.searched) + 200


def test_without_a_gap_it_says_what_could_be_missed_and_whether_they_act_alike():
    up, down = (written(lambda out, obs, clock, by=by: out + by) for by in (0.2, -0.2))
    result = diff((up, down), env=task(), **QUICK)
    assert (result.call, list(result.found)) == ("no-gap", [])
    assert "could have been missed" in result.sentence and "do not act alike" in result.sentence
    assert "They act alike" in diff((written(), chain()), env=task(), **QUICK).sentence


@pytest.mark.parametrize("name", ["sum", "product"])
def test_a_region_may_lie_in_info_or_in_a_users_signal(name):
    value = {"sum": lambda obs: obs[:, 2] + obs[:, 3], "product": lambda obs: obs[:, 2] * obs[:, 3]}
    worse = wrong_where(lambda obs, clock: value[name](obs)[:, None] >= 0.3)
    signals = {"product": lambda step: value["product"](step.obs)}
    found = diff((written(), worse), env=task(), signals=signals, **QUICK).to_dict()
    assert edges(found["findings"][0]) == pytest.approx({(name, ">="): 0.3}, abs=0.03)


def test_a_signal_that_gives_no_number_for_each_row_is_named(timid):
    with pytest.raises(InputError, match="signal 'all'"):
        diff(timid, env=task(), signals={"all": lambda step: step.obs}, **QUICK)


class Sighted(nn.Module):
    def __init__(self, dazzled):
        super().__init__()
        self.dazzled, self.out = dazzled, nn.Linear(3, 2, bias=False)
        self.eye = nn.Sequential(nn.Conv2d(1, 3, 12), nn.Tanh(), nn.Flatten())
        self.out.weight.data.zero_()
        self.eye[0].weight.data.fill_(0.005)

    def forward(self, obs):
        bright = obs["image"].mean(dim=(1, 2, 3))[:, None] > self.dazzled
        return self.out(self.eye(obs["image"])) + obs["target"] * (1 - 2 * bright.float())


@pytest.mark.slow
def test_a_region_of_images_is_a_component_and_is_shown_by_frames():
    pair = tuple(HookedMesaPolicy(Sighted(limit), head="clip") for limit in (2, 0.7))
    result = diff(pair, env=task(Lit), **QUICK)
    first = result.to_dict()["findings"][0]
    assert first["rule"][0]["name"].startswith("component 1 of net.eye")
    assert (first["rescue"], first["share"]) == pytest.approx((1, 0.3), abs=0.08)
    assert len(result.plot("finding-1-frames").axes) == 12


def test_sampled_actions_are_handed_over_with_the_same_noise():
    nets = written().net, wrong_where(in_a_corner).net
    pair = tuple(HookedMesaPolicy(n, head="clip", distribution=Gaussian(-2.0)) for n in nets)
    first = diff(pair, env=task(), sample=True, **QUICK).found[0]
    assert first.scores["rescue"].value == pytest.approx(1, abs=0.05)


@pytest.mark.slow
def test_an_environment_that_ignores_its_seed_gets_the_same_answer():
    seeds = iter(range(10**9))

    class Unseeded(Echo):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=next(seeds))

    worse = wrong_where(lambda obs, clock: obs[:, [3]] >= 0.4)
    found = diff((written(), worse), env=task(Unseeded), **QUICK).to_dict()
    assert edges(found["findings"][0]) == pytest.approx({(3, ">="): 0.4}, abs=0.03)
    assert found["findings"][0]["confirmed"]


def test_on_a_recording_it_says_where_actions_differ_and_that_this_is_not_behaviour():
    result = diff((written(), wrong_where(in_a_corner)), observations=normal(3000, 4).numpy() / 2)
    found = result.to_dict()
    first = found["findings"][0]
    assert (found["call"], found["better"], first["confirmed"]) == ("actions-differ", None, False)
    assert edges(first) == pytest.approx({(2, "<"): -0.2, (3, ">="): 0.1}, abs=0.03)
    assert "not behaviour" in found["sentence"]
    assert (result.save("run") / "reports" / "finding-1.png").exists()


@pytest.mark.slow
def test_less_can_be_better():
    result = diff(("small-reward", "small-signature-terminal"), seeds=8, budget=400)
    assert (result.readout, result.better) == ("old_basin_pref", 1)
    assert result.means[1] < result.means[0]


def test_files_of_one_name_go_by_their_folders():
    def at(path):
        return written().variant(info=replace(PolicyInfo(Path(path).stem), source=path))

    assert Pair.of(at("x/sac/1/model.zip"), at("y/ppo/1/model.zip")).names == ("sac", "ppo")
    assert Pair.of(at("x/1/model.zip"), at("x/2/model.zip")).names == ("1/model", "2/model")


class Wrapped(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, obs):
        return self.layers(obs)


@pytest.mark.parametrize("kind", [nn.Sequential, Wrapped])
def test_a_layers_weights_are_swapped_with_its_norm(kind):
    def policy(shift):
        torch.manual_seed(0)
        norm = nn.BatchNorm1d(8)
        norm.running_mean += shift
        net = kind(nn.Linear(4, 8), norm, nn.ReLU(), nn.Linear(8, 2)).eval()
        return HookedMesaPolicy(net, head="identity", obs_shape=(4,))

    sound, drifted, obs = policy(0), policy(1), torch.randn(5, 4)
    [first] = swappable_layers((sound, drifted))
    assert with_weights(drifted, sound, first.names)(obs).equal(sound(obs))
    assert not drifted(obs).equal(sound(obs))
