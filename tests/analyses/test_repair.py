"""`repair`: a planted flaw is undone on fresh seeds, and nothing is claimed where nothing helps."""

from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control import CartPoleEnv
from torch import nn

from hookedmesa import (
    ActionHead,
    Add,
    Affine,
    Arm,
    Batch,
    Branch,
    Environment,
    Gaussian,
    HookedMesaPolicy,
    InputError,
    Intervened,
    Intervention,
    Remap,
    Trial,
    evaluate,
    export,
    repair,
    report,
    save_policy,
    sweep,
    write_back,
)
from hookedmesa.analyses.failures import warning
from hookedmesa.analyses.failures.history import history_of
from hookedmesa.analyses.repair import confirm, search
from hookedmesa.analyses.repair.clues import Clues, Marks
from hookedmesa.analyses.repair.edits import Edit, Knob, Term
from hookedmesa.analyses.repair.effects import Preview
from hookedmesa.analyses.repair.goal import Goal, Measure
from hookedmesa.analyses.rules import Clause, Rule
from hookedmesa.analyses.search import Outcome
from hookedmesa.episodes.rollout import record
from hookedmesa.episodes.trial import prepare, prepare_agents
from hookedmesa.policy import variants
from tests.analyses.test_checkup import EndsItself
from tests.analyses.test_failures import Slope, waiting
from tests.helpers import cli_json, random_policy

THIRD = range(5000, 5064)
QUICK = {"budget": 12_000, "seeds": 32}


class Tracks(Batch):
    def __init__(self, seeds, env):
        self.env, self.clock = env, 0
        self.seen = np.array([np.random.default_rng(s).uniform(-1, 1, (9, 3)) for s in seeds])
        self.effort, self.worst = np.zeros(len(seeds)), np.zeros(len(seeds))

    def observe(self):
        return self.seen[:, self.clock]

    def step(self, action):
        self.env.steps += len(action)
        if self.env.steps > self.env.stops_at:
            raise KeyboardInterrupt
        a, b, c = self.seen[:, self.clock].T
        miss = np.abs(action - np.stack([a * b + c, np.abs(a)], axis=1)).sum(axis=1)
        self.clock, self.effort = self.clock + 1, self.effort + np.abs(action[:, 0])
        self.worst = np.maximum(self.worst, miss)
        return 1 - miss, np.zeros(len(miss), bool)

    def keep(self, rows):
        self.seen, self.effort, self.worst = self.seen[rows], self.effort[rows], self.worst[rows]

    def readouts(self):
        return {"effort": self.effort, "worst": self.worst}


class Track(Environment):
    """The right action is a·b + c and |a|, so that each flaw has one undoing."""

    observation_space = gymnasium.spaces.Box(-1, 1, (3,))
    action_space = gymnasium.spaces.Box(-9, 9, (2,))
    max_steps, judged = 8, ("return", "steps", "effort", "worst")

    def __init__(self, stops_at=np.inf):
        self.steps, self.stops_at = 0, stops_at

    def start(self, seeds, device):
        return Tracks(seeds, self)


class Knowing(nn.Module):
    def __init__(self, gain=(1.0, 1, 1), offset=(0.0, 0, 0), bias=(0.0, 0)):
        super().__init__()
        self.first, self.last = nn.Linear(3, 3), nn.Linear(2, 2)
        for layer, scale, shift in ((self.first, gain, offset), (self.last, (1.0, 1), bias)):
            layer.weight.data, layer.bias.data = torch.tensor(scale).diag(), torch.tensor(shift)

    def forward(self, obs):
        seen = self.first(obs)
        a, b, c = seen[:, :1], seen[:, 1:2], seen[:, 2:]
        return self.last(torch.cat([a * b + c, a.abs()], dim=1))


def knowing(**flaw):
    return HookedMesaPolicy(Knowing(**flaw), head="identity", obs_shape=(3,))


def third(agent, readout="return"):
    return evaluate(agent, env=Track(), seeds=THIRD).readouts[readout].mean()


@pytest.fixture(scope="module", autouse=True)
def short_training():
    with pytest.MonkeyPatch.context() as patcher:
        patcher.setattr(warning, "UPDATES", 100)
        patcher.setattr(variants, "IMITATION_STEPS", 150)
        patcher.setattr(search, "ROUNDS", 4)
        yield


@pytest.mark.parametrize(
    ("flaw", "wanted"),
    [
        ({"offset": (0.5, 0, 0)}, {"kind": "offset", "channel": 0, "amount": -0.5}),
        ({"gain": (1.0, 2.5, 1)}, {"kind": "gain", "channel": 1, "amount": 0.4}),
        ({"bias": (0.0, -0.4)}, {"kind": "offset", "action": 1, "amount": 0.4}),
    ],
)
@pytest.mark.slow
def test_a_planted_flaw_is_undone_by_one_number(flaw, wanted):
    result = repair(knowing(**flaw), env=Track(), **QUICK)
    [edit] = result.edits
    assert {key: edit[key] for key in wanted} == pytest.approx(wanted, abs=0.08)
    assert third(knowing(**flaw)) < 0.8 * 8 and third(result.policy) > 0.9 * 8
    assert result.gain.low > 0 and result.steps <= result.budget


class Twins(Tracks):
    """Two sensors report c, and the policy averages them."""

    def observe(self):
        seen = self.seen[:, self.clock]
        return np.hstack([seen, seen[:, 2:] + 0.05 * seen[:, :1] * seen[:, 1:2]])


class TwinTrack(Track):
    observation_space = gymnasium.spaces.Box(-2, 2, (4,))

    def start(self, seeds, device):
        return Twins(seeds, self)


class Averaging(Knowing):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.first.weight.data, self.first.bias.data = torch.eye(4), torch.zeros(4)

    def forward(self, obs):
        a, b, c, d = self.first(obs).split(1, dim=1)
        return self.last(torch.cat([0.975 * a * b + (c + d) / 2, a.abs()], dim=1))


@pytest.mark.slow
@pytest.mark.parametrize(
    "where",
    [
        "first layer",
        *(pytest.param(w, marks=pytest.mark.slow) for w in ("normaliser", "last layer")),
    ],
)
def test_of_three_edits_that_act_alike_it_takes_the_one_that_undoes_the_flaw(where):
    net, mean = Averaging(), torch.zeros(4)
    held, key, place, amount = {
        "normaliser": (mean, "channel", 2, -0.8),
        "first layer": (net.first.bias.data, "channel", 3, 0.8),
        "last layer": (net.last.bias.data, "action", 0, 0.4),
    }[where]
    held[place] = amount
    policy = HookedMesaPolicy(net, mean, torch.ones(4), head="identity")
    result = repair(policy, env=TwinTrack(), **QUICK)
    assert [edit.get(key) for edit in result.edits] == [place]
    assert result.to_dict()["about_as_good"] and "could not tell" not in result.sentence


class Scoring(nn.Module):
    """The true value of an action, on `TwinTrack`."""

    def forward(self, obs, action):
        a, b, c, _ = obs.split(1, dim=1)
        return -(action - torch.cat([a * b + c, a.abs()], dim=1)).square().sum(dim=1)


def marks_of(policy, env, *edits):
    """Each edit's, less those of the policy as it is."""
    trial, [agent] = prepare([policy], {"env": env, "seeds": 16})
    history = history_of(agent, trial, None, 1000, [])
    preview = Preview(history, history.endings.readouts["return"])
    clues = Clues(preview, agent, [record(agent, trial)], Edit())
    found = [clues._read(Edit((Term(*each),)))[1] for each in edits]
    return [Marks(*np.subtract(each, clues._read(Edit())[1])) for each in found]


def test_a_critic_of_actions_prefers_the_edit_that_undoes_a_flaw_in_the_actor():
    net = Averaging()
    net.first.weight.data[1, 1] = 2.0
    critic = Branch(Scoring(), ("input.normalized", "action"))
    policy = HookedMesaPolicy(net, head="identity", obs_shape=(4,), critic=critic)
    gains = ((Knob("channel", place, True), -0.5) for place in (1, 0))
    undoing, other = marks_of(policy, TwinTrack(), *gains)
    assert undoing.regret < -2 and other.regret > undoing.regret + 2


def test_a_bias_that_the_last_layer_cannot_have_learned_speaks_for_its_undoing():
    offsets = ((Knob("action", place), -3.0) for place in (0, 1))
    undoing, other = marks_of(knowing(bias=(3.0, 0)), Track(), *offsets)
    assert undoing.bias < -1 < 1 < other.bias


def test_a_linear_policy_with_no_bias_of_its_own_shows_which_channel_is_misread():
    net = nn.Linear(3, 2)
    net.weight.data = torch.tensor([[1.0, 0.5, -1], [0.2, -1, 0.7]])
    net.bias.data = 0.5 * net.weight.data[:, 1]
    offsets = ((Knob("channel", place), -0.5) for place in (1, 0, 2))
    undoing, *others = marks_of(HookedMesaPolicy(net, head="identity"), Track(), *offsets)
    assert undoing.bias < -3 and all(other.bias > -1 for other in others)


class Stuck(Tracks):
    def observe(self):
        return self.seen[:, self.clock] * [1, 1, 0] + [0, 0, 0.3]


class StuckTrack(Track):
    def start(self, seeds, device):
        return Stuck(seeds, self)


@pytest.mark.parametrize("env", [Track(), StuckTrack()], ids=["all vary", "one is stuck"])
def test_a_first_layer_that_is_off_centre_shows_which_channel_is_misread(env):
    policy = random_policy((3, 16, 2), nn.Tanh, head="identity")
    first = next(each for each in policy.net.modules() if isinstance(each, nn.Linear))
    first.bias.data = 0.8 * first.weight.data[:, 1]
    offsets = ((Knob("channel", place), -0.8) for place in (1, 0))
    undoing, other = marks_of(policy, env, *offsets)
    assert undoing.drift < min(other.drift, 0) - 3


def test_moving_a_channel_that_never_varies_restores_no_mark_of_the_inputs():
    policy = random_policy((3, 16, 2), nn.Tanh, head="identity")
    [marks] = marks_of(policy, StuckTrack(), (Knob("channel", 2), -0.3))
    assert (marks.mean, marks.centre, marks.drift) == pytest.approx((0, 0, 0), abs=1e-6)


def test_only_sizes_of_one_sign_speak_for_each_other():
    small, large, opposite = (Edit((Term(Knob("action", 0), size),)) for size in (0.1, 2, -0.1))
    assert small.ways == large.ways != opposite.ways


def goal_on_track():
    trial, [agent] = prepare([knowing(bias=(0.4, 0))], {"env": Track(), "seeds": 4})
    return Goal.of(Measure("return", 1), [], history_of(agent, trial, None, 1, []))


def scores_of(goal, gain, failures, seeds=64):
    scores = np.repeat(goal.unedited.mean(axis=1, keepdims=True), seeds, axis=1)
    goal.row(scores, "return")[:] += gain * np.linspace(0.9, 1.1, seeds)
    goal.row(scores, "failures")[:failures] = 1
    return scores


def test_in_the_search_falls_count_however_large_the_gain():
    goal = goal_on_track()
    assert goal.merit(scores_of(goal, 100, 0)) > goal.merit(scores_of(goal, 105, 13))


@pytest.mark.parametrize(("failures", "chosen"), [(1, 0), (13, 1)])
def test_a_simpler_edit_is_passed_over_if_it_clearly_fails_more_often(failures, chosen):
    goal = goal_on_track()
    before = scores_of(goal, 0, 64)
    outcomes = (Outcome(scores_of(goal, *own), before, before) for own in ((9, failures), (10, 0)))
    tested = [confirm.Tested(None, 0.05, [*range(64)], own, goal=goal) for own in outcomes]
    assert all(each.confirmed for each in tested)
    assert confirm.simplest_enough(tested) is tested[chosen]


class Far(Tracks):
    def observe(self):
        return self.seen[:, self.clock] + [0, 0, 20]


class FarTrack(Track):
    observation_space = gymnasium.spaces.Box(-30, 30, (3,))

    def start(self, seeds, device):
        return Far(seeds, self)


@pytest.mark.slow
def test_a_gain_is_undone_about_zero_on_a_channel_that_is_far_from_it():
    policy = knowing(gain=(1.0, 1, 2), offset=(0.0, 0, -20))
    [edit] = repair(policy, env=FarTrack(), **QUICK).edits
    assert (edit["channel"], edit["amount"], edit["centre"]) == (2, 0.5, 0)


@pytest.mark.slow
def test_edits_that_nothing_tells_apart_are_both_named():
    def act(obs):
        return np.array([obs[0] * obs[1] + obs[2] + 0.4, abs(obs[0])])

    sentence = repair(act, env=Track(), **QUICK).sentence
    assert "could not tell it from" in sentence
    assert "channel 2" in sentence and "action 0" in sentence


@pytest.mark.slow
def test_a_small_gain_is_called_small():
    result = repair(knowing(bias=(0, 0.05)), env=Track(), **QUICK)
    assert result.sentence.startswith("Only a small gain, of 5%: lowering action 1")


@pytest.mark.slow
@pytest.mark.parametrize(("seeds", "confirmed"), [(64, False), (640, True)])
def test_a_slight_gain_must_outweigh_crashes_that_its_seeds_could_miss(seeds, confirmed):
    result = repair(knowing(bias=(0, 0.05)), env=Track(), **QUICK)
    _, _, usual = (own.mean(axis=1, keepdims=True) for own in result.chosen.outcome)
    baseline = np.repeat(usual, seeds, axis=1)
    scores, control = baseline.copy(), baseline.copy()
    row = result.goal.names.index("return")
    scores[row] += np.linspace(0.1, 0.3, seeds)
    control[row, ::2] -= 20
    tested = replace(
        result.chosen, seeds=list(range(seeds)), outcome=Outcome(scores, control, baseline)
    )
    assert tested.evidence > 1 and tested.confirmed == confirmed
    said = replace(result, rungs=[tested], chosen=tested if confirmed else None).sentence
    assert ("too rare to have turned up" in said) != confirmed


def test_the_budget_holds_when_edits_make_episodes_far_longer(monkeypatch):
    def weak(obs):
        return int(obs[2] + 0.3 * obs[3] > 0.25)

    steps, step = [], CartPoleEnv.step
    monkeypatch.setattr(CartPoleEnv, "step", lambda *own: steps.append(1) or step(*own))
    result = repair(weak, env="CartPole-v1", max_steps=200, budget=10_000, jobs=1)
    assert result.repaired and result.after > 3 * result.before
    assert 5000 < len(steps) <= result.steps <= 10_000


def test_a_perfect_policy_gets_no_repair_and_no_file(tmp_path):
    result = repair(knowing(), env=Track(), **QUICK)
    assert not result.repaired and result.policy is None and result.to_dict()["edits"] == []
    assert result.sentence.startswith("No repair is confirmed.")
    assert not (result.save(tmp_path / "run") / "policy.safetensors").exists()


@pytest.mark.slow
def test_two_flaws_take_two_numbers_and_the_file_is_what_was_confirmed(tmp_path):
    net = Knowing(offset=(0.0, 0, 0.5), bias=(0.0, 0.4))
    result = repair(HookedMesaPolicy(net, head="identity", obs_shape=(3,)), env=Track(), **QUICK)
    assert len(result.edits) == 2 and result.ladder["numbers"].tolist()[:2] == [1, 2]
    file = result.save(tmp_path / "run") / "policy.safetensors"
    again = evaluate(file, env=Track(), seeds=result.chosen.seeds)
    assert again.readouts["return"].mean() == pytest.approx(result.after, rel=1e-6)
    assert result.chosen.candidate.words in again.run.policies[0].provenance
    assert export(file, tmp_path / "mended.onnx", env=Track()).path.exists()
    write_back(result.policy, net)
    mended = HookedMesaPolicy(net, head="identity", obs_shape=(3,))
    assert third(mended) == pytest.approx(third(result.policy), rel=1e-4)


def test_a_controller_is_repaired_too():
    def act(obs):
        return np.array([obs[0] * obs[1] + obs[2], abs(obs[0]) + 0.5])

    result = repair(act, env=Track(), budget=4000, seeds=16)
    assert [edit.get("action") for edit in result.edits] == [1] and third(result.policy) > 7


@pytest.mark.slow
def test_it_aims_at_a_readout_and_holds_another():
    policy, options = (
        knowing(offset=(0.0, 0, 0.5)),
        {"env": Track(), "aim": "effort:lower", **QUICK},
    )
    free, held = repair(policy, **options), repair(policy, hold="worst:lower", **options)
    assert third(free.policy, "effort") < third(held.policy, "effort") < third(policy, "effort")
    assert third(held.policy, "worst") < 1.05 * third(policy, "worst") < third(free.policy, "worst")
    assert "It costs return" in free.sentence


@pytest.mark.slow
def test_it_aims_at_failures():
    options = {"env": Track(), "aim": "failures", "failure": "worst>0.3", **QUICK}
    found = repair(knowing(bias=(0.4, 0)), **options).to_dict()
    assert (found["before"], found["after"], found["failure_rate_after"]) == (1, 0, 0)


@pytest.mark.slow
def test_a_change_in_the_failure_rate_that_may_be_chance_is_said_to_be():
    result = repair(knowing(bias=(0.5, 0.0)), env=Track(), failure="worst>0.3", **QUICK)
    assert "failure rate from 100% to 0%, on" in result.sentence
    scores, _, baseline = result.chosen.outcome
    baseline[0, 2:], scores[0, 1:4] = 0, 1
    assert "% (which may be chance), on" in result.sentence


@pytest.mark.slow
def test_an_interrupted_search_carries_on_to_the_same_answer():
    policy, whole, cut = knowing(offset=(0.5, 0, 0)), Track(), Track(stops_at=6000)
    wanted = repair(policy, env=whole, **QUICK)
    with pytest.raises(KeyboardInterrupt):
        repair(policy, env=cut, **QUICK)
    result = repair(policy, env=(rest := Track()), **QUICK)
    assert result.sentence == wanted.sentence and rest.steps < whole.steps - 3000
    assert "The search carried on from one that was interrupted." in result.run.notes


def test_affine_arms_in_one_call_equal_each_alone():
    edits = [Affine(torch.rand(3) + 0.5, torch.rand(3)) for _ in range(3)]
    arms = [Arm(interventions=[Intervention("input.obs", edit)]) for edit in edits]
    trial = Trial.of(env=Track(), seeds=5)
    together = [own["return"].tolist() for own in sweep(knowing(), arms, trial)]
    assert together == [sweep(knowing(), [arm], trial)[0]["return"].tolist() for arm in arms]
    assert len(set(map(tuple, together))) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"aim": "effort"}, "Which way effort is better"),
        ({"aim": "retrun"}, "Did you mean 'return'"),
        ({"hold": "effort:less"}, "direction"),
        ({"aim": "failures"}, "Say what a failure is"),
        ({"budget": 300}, "at least 1,600 steps"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(InputError, match=message):
        repair(knowing(), env=Track(), **options)


@pytest.mark.slow
def test_a_teachers_part_is_distilled_and_the_students_own_skill_is_kept(monkeypatch):
    monkeypatch.setattr(variants, "IMITATION_STEPS", 500)
    obs = 2 * torch.rand(4000, 3, generator=torch.Generator().manual_seed(0)) - 1
    flawed = knowing()(obs).detach() + (obs[:, 2:] > 0.4)
    student = variants.imitate(
        random_policy((3, 64, 64, 2), nn.ReLU, head="identity"), obs, flawed, None, None
    )

    def teacher(obs):
        return np.array([obs[0] * obs[1] + obs[2], abs(obs[0]) + 0.6 * (obs[2] < -0.2)])

    result = repair(student, teacher=teacher, env=Track(), **QUICK)
    [edit] = result.edits
    assert edit["kind"] == "teacher" and edit["finding"]["rule"][0]["channel"] == 2
    assert third(result.policy) > third(student) + 0.8 * (third(teacher) - third(student))
    own = obs[obs[:, 2] < -0.2]
    assert (result.policy(own) - knowing()(own)).abs()[:, 1].mean() < 0.1
    assert list(result.policy.sites) == list(student.sites)


@pytest.mark.slow
def test_the_command_saves_a_policy_that_does_what_it_says(tmp_path):
    lame = Intervened(
        "small-signature-terminal", [Intervention("net.4", Add(torch.tensor([-1.0, 0])))], "lame"
    )
    save_policy(lame, tmp_path / "lame.safetensors")
    found = cli_json(
        "repair", "lame.safetensors", "--out", "run", "--budget", 100_000, "--seeds", 32
    )
    scores = evaluate(tmp_path / "run/policy.safetensors", seeds=found["seeds"]).readouts
    assert found["repaired"] and found["gain_low"] > 0 and found["control"] < found["gain"]
    assert scores["terminal_alignment"].mean() == pytest.approx(found["after"], abs=1e-4)
    assert "Before and after" in report(tmp_path / "run").read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_teacher_that_is_no_better_teaches_nothing():
    result = repair(knowing(bias=(0.4, 0)), teacher=knowing(bias=(0.8, 0)), env=Track(), **QUICK)
    assert "not measurably better" in " ".join(result.run.notes)
    assert result.edits[0]["kind"] == "offset"


@pytest.mark.slow
def test_it_mends_a_policy_for_a_range_of_changes():
    result = repair(knowing(), env=Track(), changes="action-gain=0.4:0.6", budget=24_000)
    assert {edit["kind"] for edit in result.edits} == {"gain"}
    assert result.before < 5 < 6.5 < result.after and third(result.policy) < third(knowing())


def editor_of(policy, **options):
    trial, [agent] = prepare_agents([policy], {"seeds": 4, **options})
    return Preview(history_of(agent, trial, None, 1, []), np.zeros(4)).editor


def test_a_gain_is_told_before_the_offset_that_follows_it():
    terms = Term(Knob("action", 0), 0.3), Term(Knob("action", 0, True), 1.0)
    editor, edit = editor_of(knowing(), env=Track()), Edit().with_terms(*terms)
    assert editor.affine(edit, "action")[:, 0].tolist() == [2, 0.3]
    assert editor.words(edit) == "scaling action 0 by 2 and raising action 0 by 0.3"
    assert [each["kind"] for each in editor.to_json(edit)] == ["gain", "offset"]


def test_an_edit_of_a_saturated_action_is_said_to_come_before_the_clip():
    policy = HookedMesaPolicy(Knowing(bias=(20.0, 0)), head="clip", obs_shape=(3,))
    editor = editor_of(policy, env=Track())
    said = [editor.words(Edit((Term(Knob("action", place), -1.0),))) for place in (0, 1)]
    assert said == ["lowering action 0 by 1 before it is clipped", "lowering action 1 by 1"]


def test_an_edit_whose_file_could_not_sample_is_confirmed_without_one(monkeypatch):
    gated = Edit((Term(Knob("action", 1), -0.4),), Rule.of(Clause(0, True, 2.0)))

    def only_gated(self):
        self._heats(([gated], 4, 1.0))
        return [gated]

    monkeypatch.setattr(search.Search, "ladder", only_gated)
    spread = nn.Linear(3, 2)
    spread.weight.data, spread.bias.data = torch.zeros(2, 3), torch.full((2,), -4.0)
    drawn = Gaussian(Branch(spread, "input.normalized"))
    net = Knowing(bias=(0.0, 0.4))
    policy = HookedMesaPolicy(net, head="identity", obs_shape=(3,), distribution=drawn)
    result = repair(policy, env=Track(), sample=True, budget=2000, seeds=16)
    assert result.repaired and not result.other_files() and "not sample" in result.details()


@pytest.mark.slow
def test_an_edit_that_reaches_the_tasks_own_end_no_longer_fails(monkeypatch):
    monkeypatch.setattr(search, "ROUNDS", 1)
    monkeypatch.setattr(warning, "FEWEST_FAILURES", 1000)
    result = repair(lambda obs: np.zeros(1), env=EndsItself, budget=3000, seeds=16)
    assert result.after == 12 and "failure rate from 100% to 0%" in result.sentence


@pytest.mark.slow
def test_a_find_that_the_budget_never_confirmed_is_named(monkeypatch):
    def weak(obs):
        return int(obs[2] + 0.3 * obs[3] > 0.25)

    monkeypatch.setattr("hookedmesa.analyses.repair.run.confirm", lambda *arguments: [])
    result = repair(weak, env="CartPole-v1", max_steps=50, budget=6000, jobs=1)
    assert not result.repaired and f"ran out before {result.untested[0]}" in result.sentence


def test_no_repair_sends_a_forbidden_action():
    options = {"env": Slope, "max_steps": 10, "seeds": 4}
    assert "choice" not in {knob.on for knob in editor_of(waiting, **options).knobs()}
    with pytest.raises(InputError, match="it would send forbidden actions"):
        repair(waiting, changes="action-noise=0:0.2", **options)


def test_an_edit_names_the_right_place_where_the_agent_reorders_its_channels_and_actions():
    arm = [
        Intervention("input.obs", Remap([2, 1, 0], -torch.ones(3), torch.zeros(3))),
        Intervention("action", Remap([1, 0], torch.ones(2), torch.zeros(2))),
    ]
    agent = Intervened(knowing(), arm, "put right")
    editor = editor_of(agent, env=Track())
    edit = Edit((Term(Knob("channel", 0), 0.5),))
    assert editor.words(edit).startswith("reading channel 0 0.5 higher")
    edited = editor.edited(edit).interventions
    assert [type(each.edit) for each in edited] == [Affine, Remap, Remap]
    assert "the network's own action 0" in editor.words(Edit((Term(Knob("action", 0), 0.5),)))


def test_the_readout_that_is_judged_on_keeps_its_direction_beside_another_aim():
    options = {"env": Track(), "seeds": 4, "readout": "effort", "better": "lower"}
    trial, [agent] = prepare([knowing()], options)
    goal = Goal.of(Measure("return", 1), [], history_of(agent, trial, None, 1, []))
    assert goal.main == ("effort", -1) and goal.signs["effort"] == -1


def test_a_logit_of_a_multi_discrete_action_is_told_as_its_choice():
    class Dials(Track):
        action_space = gymnasium.spaces.MultiDiscrete([3, 2], start=[-1, 0])

    policy = HookedMesaPolicy(nn.Linear(3, 5), head=ActionHead("argmax", sizes=[3, 2]))
    editor = editor_of(policy, env=Dials())
    said = [editor.words(Edit((Term(Knob("action", place), 1.0),))) for place in (0, 4)]
    assert "action 0 at -1 more readily" in said[0] and "action 1 at 1 more readily" in said[1]


def test_actions_that_an_edit_takes_out_of_their_bounds_are_noticed():
    trial, [agent] = prepare([knowing()], {"env": Track(), "seeds": 4})
    preview = Preview(history_of(agent, trial, None, 1, []), np.zeros(4))
    edits = (Edit((Term(Knob("action", 1), amount),)) for amount in (1.0, 20.0))
    assert list(map(preview.oversteps, edits)) == [False, True]
