"""What the viewer is given."""

import base64
import ctypes.util
import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from hookedmesa import (
    GymEnvironment,
    InputError,
    ablate,
    diff,
    evaluate,
    report,
    rollout,
    timeline,
    trace,
)
from hookedmesa.analyses.watch import rendering
from tests.analyses.gap_kit import QUICK, STEPS, Echo, Lit, Pick, chain, task, written, wrong_where
from tests.helpers import cli, random_policy
from tests.networks import policy_of
from tests.reports.viewer_kit import (
    Shown,
    handed_steps,
    image_policy,
    lines_of,
    region_diff,
    scenes_of,
    topics_of,
)


def brightness(frame):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(frame)))).mean()


def unrendered(scene):
    """Its notes, but for the one that says so. Any other tells of an episode that went wrong."""
    return [note for note in scene["notes"] if "no rgb_array mode" not in note]


@pytest.fixture(scope="module")
def region():
    return region_diff()


@pytest.mark.slow
def test_it_shows_the_episodes_of_both_policies_and_the_hybrid(region):
    [scene, *_] = scenes_of(region)
    seed, lines, hybrid = int(scene["seed"]), lines_of(scene), scene["episodes"][2]
    again = rollout(region.hybrid(), [seed], env=task())
    assert lines["reward"][2][:-1] == pytest.approx(again.rewards[0].tolist(), abs=1e-4)
    assert lines["return so far"][0][-1] == 0 > lines["return so far"][1][-1]
    [rule] = region.found[0].where["rule"]
    inside = again.observations[0, :, 2] >= rule["threshold"]
    assert handed_steps(hybrid) == inside.nonzero()[:, 0].tolist() != []
    assert (scene["traces"][0]["name"], scene["traces"][0]["levels"]) == (
        "channel 2",
        [rule["threshold"]],
    )
    expected = 127 * (1 + again.observations[0, :, 0])
    assert list(map(brightness, hybrid["frames"][:-1])) == pytest.approx(expected.tolist(), abs=2)
    assert scene["notes"] == []


def test_each_direction_offers_the_clearest_the_typical_and_the_worst(region):
    rescue, broken, *_ = topics = topics_of(region)
    assert len(topics) == 2 * sum(each.confirmed for each in region.found)
    seeds = list(map(int, rescue["seeds"]))
    for topic, way in ((rescue, "rescue"), (broken, "break")):
        better, worse, mixed = np.array(topic["scores"])
        again = rollout(region.hybrid(0, way), seeds, env=task()).readouts["return"]
        assert mixed == pytest.approx(again, abs=1e-3)
        picks = {each["name"]: seeds.index(int(each["seed"])) for each in topic["picks"]}
        assert picks["Worst"] == picks["Clearest"] == worse.argmin() != picks["Typical"]
        assert abs(worse[picks["Typical"]] - np.median(worse)) < worse.std() / 2
        for scene in topic["scenes"]:
            ends = [line[-1] for line in lines_of(scene)["return so far"]]
            place = seeds.index(int(scene["seed"]))
            assert ends == pytest.approx([better[place], worse[place], mixed[place]], abs=1e-3)
    every = [e for topic in topics for scene in topic["scenes"] for e in scene["episodes"]]
    stored = [each["film"] for each in every if each["frames"]]
    assert sorted(stored) == sorted({each["film"] for each in every}) and len(stored) < len(every)


def test_an_episode_says_how_it_ended_and_has_its_last_numbers():
    def balance(obs):
        return int(obs[2] + obs[3] > 0)

    env = GymEnvironment("CartPole-v1", max_steps=20)
    [topic] = topics_of(evaluate([balance, lambda obs: 1], env=env, seeds=3))
    assert [topic["picks"][0]["name"], topic["failed"]] == ["A failure", [[], [0, 1, 2]]]
    scene = topic["scenes"][0]
    assert [each["ending"] for each in scene["episodes"]] == ["time limit", "fails"]
    *_, before, last = lines_of(scene)["pole angle"][1]
    assert last < -0.2095 < before
    assert lines_of(scene)["action"][1][-1] == 1


def test_of_many_policies_eval_shows_the_best_and_the_worst():
    gains = [0.8, 1.0, 0.9, 0.1, 0.7, 0.5]
    policies = [written(lambda out, obs, clock, gain=gain: gain * out) for gain in gains]
    result = evaluate(policies, env=task(), seeds=4)
    [topic] = topics_of(result)
    expected = [result.each[place].readouts["return"] for place in (1, 3, 4, 5)]
    assert np.array(topic["scores"]) == pytest.approx(np.array(expected), abs=1e-3)
    assert topic["picks"][0]["name"] == "Clearest"


def test_an_edited_channel_is_named_and_traced_as_it_was_and_as_it_was_seen():
    names = ["gap", "lean", "sky", "wind"]
    options = {"env": task(), "seeds": 4, "channel_names": names, "method": "zero"}
    [scene, *_] = scenes_of(ablate(chain(), channels=True, units=[1], controls=0, **options))
    assert scene["episodes"][1]["name"] == "without lean"
    true, seen = scene["traces"][:2]
    assert (true["name"], seen["name"]) == ("lean, true", "lean, as seen")
    assert set(seen["lines"][1]) == {0} and seen["lines"][0] == true["lines"][0]
    assert 0 not in true["lines"][1]
    assert not any("input.obs" in name for name in lines_of(scene))


def test_a_controller_with_senses_of_its_own_shares_only_its_actions():
    [scene, *_] = scenes_of(evaluate(["small-reward", "oracle"], seeds=2))
    assert list(map(bool, lines_of(scene)["x"])) == [True, False]
    assert all(lines_of(scene)["action 0"])


def test_every_unit_of_a_set_is_offered():
    policy, units = random_policy((4, 16, 2)), list(range(2, 14))
    [scene, *_] = scenes_of(ablate(policy, units=[units], controls=0, env=task(), seeds=2))
    offered = [name for name in lines_of(scene) if name.startswith("unit")]
    assert offered == [f"unit {unit} of net.1" for unit in units]


def _swapped_choice(output, obs, clock):
    return torch.where(output.argmax(1, keepdim=True) == 0, output.roll(1, 1), output)


PAIRS = {
    "time": (written(memory=True), wrong_where(lambda o, t: t >= 8, memory=True), Echo),
    "part": (written(), written(lambda out, obs, t: out * torch.tensor([1, -1])), Echo),
    "choice": (written(discrete=True), written(_swapped_choice, discrete=True), Pick),
    "weights": (chain(), chain((1, 0.3, 1)), Echo),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", PAIRS)
def test_the_marks_follow_each_kind_of_finding(kind):
    *pair, env = PAIRS[kind]
    [scene, *_] = scenes_of(diff(tuple(pair), env=task(env), **QUICK))
    lines, handed = lines_of(scene), handed_steps(scene["episodes"][2])
    chose_first = [step for step, action in enumerate(lines.get("action", [[]])[0]) if action == 0]
    steps = {"time": [8, 9, 10, 11], "part": list(range(STEPS)), "choice": chose_first}
    assert handed == steps.get(kind, [])
    assert lines["return so far"][2][-1] == pytest.approx(0, abs=1e-4)
    assert unrendered(scene) == []


@pytest.mark.slow
def test_a_scrambled_input_is_shown_as_it_was_scored():
    misled = written(lambda out, obs, clock: 0.5 * out + obs[:, 3:4])
    result = diff((written(), misled), env=task(), **QUICK)
    [scene, *_] = scenes_of(result)
    assert result.found[0].kind == "input"
    assert [each["name"].endswith("scrambled") for each in scene["episodes"]] == [0, 0, 1, 1]
    assert scene["traces"][0]["name"].removesuffix(", true") in result.found[0].where["labels"]
    assert lines_of(scene)["reward"][:2] != lines_of(scene)["reward"][2:]
    assert unrendered(scene) == []


def test_ablate_and_trace_show_their_edits():
    [ablated, *_] = scenes_of(ablate(chain(), layer="net.1", units=[2, 5], env=task(), seeds=4))
    assert ablated["episodes"][1]["name"] == "without unit 5"
    [own, held] = next(v for name, v in lines_of(ablated).items() if name.startswith("unit 5"))
    assert len(set(held[:-1])) == 1 < len(set(own[:-1]))
    [traced, *_] = scenes_of(trace(chain(), [0], layer="net.1", env=task(), seeds=8))
    clean, corrupted, restored = (line[-1] for line in lines_of(traced)["return so far"])
    assert clean == pytest.approx(restored, abs=1e-4) and corrupted < -1
    assert [each["name"] for each in traced["traces"][:2]] == [
        "channel 0, true",
        "channel 0, as seen",
    ]
    assert unrendered(ablated) + unrendered(traced) == []


class Chaotic(Echo):
    """The last digit of an action soon decides everything, and episodes differ in length."""

    def step(self, action):
        self.seen = np.sin(1e4 * (self.seen + action.sum())).astype(np.float32)
        return self.seen, float(self.seen[0]), self.seen[1] > 0.99, False, {}


def test_a_chaotic_episode_is_the_one_that_was_scored():
    result = evaluate(policy_of("gru"), env=task(Chaotic), seeds=24)
    assert len(set(result.readouts["steps"])) > 1
    scenes = scenes_of(result.watching(seeds=result.seeds[:8]))
    shown = [lines_of(scene)["return so far"][0][-1] for scene in scenes]
    assert shown == pytest.approx(result.readouts["return"][:8], rel=1e-4)


def test_the_seeds_of_a_batched_simulator_are_the_scored_episodes():
    env = gymnasium.make_vec("CartPole-v1", 4)
    [topic] = topics_of(evaluate(lambda obs: int(obs[2] > 0), env=env, seeds=8))
    assert len(topic["scenes"]) > 1
    for scene in topic["scenes"]:
        score = topic["scores"][0][topic["seeds"].index(scene["seed"])]
        assert lines_of(scene)["return so far"][0][-1] == score


def test_an_episode_that_cannot_be_repeated_says_so():
    class Unseeded(Shown):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=int.from_bytes(os.urandom(4)))

    [scene, *_] = scenes_of(evaluate(random_policy((4, 8, 2)), env=task(Unseeded), seeds=2))
    assert "not the episode" in scene["notes"][0]
    assert scene["episodes"][0]["frames"] == []


def test_sampled_actions_values_and_chosen_units_are_the_policys_own():
    policy = random_policy((4, 8, 3), head="argmax", critic=nn.Linear(4, 1))
    result = evaluate(policy, env=task(Pick), seeds=2, sample=True)
    [scene, *_] = scenes_of(result.watching(seeds=[7], units={"net.1": [5]}))
    own = rollout(policy, [7], env=task(Pick), sample=True, names_filter=["net.1", "value"])
    lines = {name.partition(" in ")[0]: each[0][:-1] for name, each in lines_of(scene).items()}
    assert lines["action"] == own.actions[0].tolist()
    assert lines["value"] == pytest.approx(own.cache["value"][0].tolist(), abs=1e-4)
    assert lines["unit 5 of net.1"] == pytest.approx(own.cache["net.1"][0, :, 5].tolist(), abs=1e-4)


@pytest.mark.slow
def test_patch_shows_the_rescue_at_its_locus_on_the_field(planted_result):
    scene, reverse = (topic["scenes"][0] for topic in topics_of(planted_result))
    assert (reverse["episodes"][2]["name"], reverse["notes"]) == ("break", [])
    hybrid, seed = scene["episodes"][2], int(scene["seed"])
    assert "net.3" in hybrid["role"]
    assert scene["notes"] == []
    scored, row = planted_result.measured.first, seed - 10000
    end = [scene["episodes"][0]["places"][axis][-1] for axis in "xy"]
    assert end == pytest.approx([scored["end_x"][row], scored["end_y"][row]], abs=1e-3)
    assert scene["episodes"][0]["length"] == scored["steps"][row]


def test_without_a_gap_or_a_drop_a_typical_seed_is_shown():
    options = {"env": task(), **QUICK}
    for result in (diff((chain(), chain()), **options), timeline([chain(), chain()], **options)):
        [topic] = topics_of(result)
        assert len(topic["scenes"][0]["episodes"]) == 2
        assert topic["picks"][0]["name"] == "Typical"


def test_image_observations_stand_in_for_frames():
    policy = image_policy()
    [scene, *_] = scenes_of(evaluate(policy, env=task(Lit), seeds=2).watching(seeds=[1]))
    seen = rollout(policy, [1], env=task(Lit)).observations["image"][0, :, 0, 0, 0]
    shown = np.array(list(map(brightness, scene["episodes"][0]["frames"][:-1])))
    assert shown == pytest.approx((shown.max() * seen / seen.max()).tolist(), abs=3)
    assert "target[1]" in lines_of(scene)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda env: os._exit(1), "crashed"),
        (lambda env: time.sleep(60), "too long"),
        (lambda env: 1 / 0, "division by zero"),
        (lambda env: setattr(env, "seen", -env.seen) or np.zeros((2, 2)), "went differently"),
    ],
)
def test_a_bad_renderer_costs_only_the_frames(fault, reason, monkeypatch):
    monkeypatch.setattr(Shown, "render", fault)
    monkeypatch.setattr(rendering, "SECONDS_A_FRAME", 0.001)
    monkeypatch.setattr(rendering, "PATIENCE_SECONDS", 0.2 if reason == "too long" else 30)
    [scene, *_] = scenes_of(evaluate(random_policy((4, 8, 2)), env=task(Shown), seeds=2))
    assert reason in scene["notes"][0]
    assert len(lines_of(scene)["reward"][0]) == STEPS + 1


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("Pendulum-v1", (3, 1)), pytest.param("Hopper-v5", (11, 3), marks=pytest.mark.slow)],
)
def test_gymnasiums_tasks_render_without_a_display(name, sizes, monkeypatch):
    if name == "Hopper-v5" and not ctypes.util.find_library("EGL"):
        pytest.skip("There is no EGL.")
    monkeypatch.delenv("DISPLAY", raising=False)
    env = GymEnvironment(name, max_steps=6)
    [scene, *_] = scenes_of(evaluate([random_policy(sizes)] * 2, env=env, seeds=2))
    assert scene["notes"] == []
    first, second = (episode["frames"] for episode in scene["episodes"])
    assert first == second
    assert len(set(first)) > 1


class Endless(Shown):
    """Long, with many channels, one reward, and frames that do not compress."""

    observation_space = gymnasium.spaces.Box(-1, 1, (300,))

    def observe(self):
        self.clock = getattr(self, "clock", -1) + 1
        return self.np_random.uniform(-1, 1, 300).astype(np.float32)

    def step(self, action):
        return self.observe(), float(self.clock == 1002), False, False, {}

    def render(self):
        return np.random.default_rng(self.clock).integers(256, size=(300, 360, 3), dtype=np.uint8)


@pytest.mark.slow
def test_long_episodes_of_noise_fit_on_the_page_and_keep_a_rare_reward():
    env = GymEnvironment(Endless, max_steps=2100)
    result = evaluate([random_policy((300, 2), seed=n) for n in range(2)], env=env, seeds=2)
    assert report(result.save("run")).stat().st_size < 15_000_000
    scene = json.loads(Path("run/reports/episodes.json").read_text())[0]["scenes"][0]
    assert len(scene["episodes"][0]["frames"]) > 10
    assert scene["stride"] > 1
    assert sum(lines_of(scene)["reward"][0][:-1]) == 1


def test_a_strangers_run_can_neither_swell_the_page_nor_pass_it_other_data(region):
    folder = region.save("run")
    (folder / "reports/gap.png").write_bytes(b"\x89PNG" + bytes(12_000_000))
    page = report(folder).read_text()
    assert len(page) < 15_000_000
    assert "reports/gap.png is left out" in page
    path = folder / "reports/episodes.json"
    path.write_text(path.read_text().replace('"frames":["/9j/', '"frames":["PHN2'))
    with pytest.raises(InputError, match=r"episodes\.json: a frame is not a JPEG"):
        report(folder, "other.html")


@pytest.mark.slow
def test_report_imports_no_torch(region):
    code = "import hookedmesa, sys; hookedmesa.report('run'); print(*sys.modules)"
    region.save("run")
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "hookedmesa.reports.page" in imported
    assert "torch" not in imported


def test_the_command_line_chooses_seeds_and_units_and_checks_them_first():
    command = ["eval", "small-reward", "--seeds", 2, "--out", "run", "--watch-units"]
    for units, cause in (("net.1:900", "between 0 and"), ("nett:1", "Unknown site"), ("5", "site")):
        assert cause in cli(*command, units).stderr
    assert not Path("run").exists()
    assert cli(*command, "net.1:3-4", "--watch-seeds", "5,6").exit_code == 0
    scenes = json.loads(Path("run/reports/episodes.json").read_text())[0]["scenes"]
    assert [scene["seed"] for scene in scenes] == ["5", "6"]
    assert "unit 4 of net.1" in lines_of(scenes[1])
