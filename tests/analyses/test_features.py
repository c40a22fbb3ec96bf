import numpy as np
import pytest
import torch
from torch import nn

from hookedmesa import (
    Basis,
    HookedMesaPolicy,
    InputError,
    Intervention,
    Replace,
    ReplaceSubspace,
    ablate,
    rollout,
    save_basis,
    steer,
)
from hookedmesa.analyses.directions import Directions
from hookedmesa.analyses.features.run import features
from hookedmesa.directions import dictionary as dictionary_fit
from hookedmesa.directions.dictionary import Dictionary, load_dictionary, save_dictionary
from hookedmesa.episodes.trial import Trial
from hookedmesa.formats import container
from hookedmesa.interventions.edits import InFeatures, Reconstruct
from tests.helpers import DATA, normal, random_policy
from tests.networks import KINDS, Walk, policy_of, walk


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(dictionary_fit, "DEFAULT_STEPS", 60)


@pytest.mark.slow
def test_planted_features_are_recovered_and_not_by_a_random_dictionary():
    random = torch.Generator().manual_seed(0)
    draws = torch.rand(2, 64, 100, 48, generator=random)
    codes = (draws[0] < 3 / 48) * (0.5 + draws[1])
    policy = random_policy((48, 32, 2))
    planted = nn.functional.normalize(policy.net[0].weight.detach(), dim=0)
    policy.net[0].weight.data = planted

    def recovered(dictionary):
        return float(((planted.T @ dictionary.directions).amax(dim=1) >= 0.9).float().mean())

    result = features(policy, layer="net.0", observations=codes)
    rows = policy.net[0](codes[:32].flatten(0, 1)).detach()
    control = dictionary_fit.fit_dictionary(rows, dictionary_fit.FitSettings.at(32), random=True)
    assert recovered(result.dictionary) >= 0.9
    assert recovered(control) == 0
    own, *others = result.cells.itertuples()
    assert all(own.variance_explained_low > other.variance_explained_high for other in others)
    assert all(own.effect_low > other.effect_high for other in others)
    assert result.site_matters and "as much or more" not in str(result)

    # The states that excite a recovered feature are those in which it was planted.
    best = int((planted[:, 0] @ result.dictionary.directions).argmax()) + 1
    examples = result.examples.query("feature == @best")
    assert (examples["seed"] >= 32).all() and (examples["obs: channel 0"] > 1).all()
    assert "high channel 0" in result.features["traits"][best - 1]


@pytest.mark.parametrize(
    ("kind", "layer", "discrete", "sample"),
    [(kind, None, n % 2 == 0, n % 4 == 0) for n, kind in enumerate(KINDS)]
    + [("convolutional", "net.1", False, False), ("lstm", "memory", False, False)],
)
def test_the_scores_and_examples_equal_those_of_a_plain_rollout(kind, layer, discrete, sample):
    policy, world = (
        policy_of(kind, discrete=discrete),
        {"env": walk(kind, discrete), "sample": sample},
    )
    result = features(policy, layer=layer, steps=30, seeds=8, **world)
    dictionary, seeds = result.dictionary, range(10000, 10008)
    episodes = rollout(policy, seeds, names_filter=dictionary.layer, **world)
    site = policy_of(kind, discrete=discrete)
    site = Trial.of(site, env=world["env"]).fitted(site).site(dictionary.layer)
    values = site.by_unit(episodes.cache[site.name][episodes.alive])
    codes, own = dictionary.encode(values), result.cells.iloc[0]
    missed = (dictionary.decode(codes) - values).square().sum()
    total = (values - values.mean(dim=(0, 1))).square().sum()
    assert own["variance_explained"] == pytest.approx(float(1 - missed / total), abs=1e-4)
    assert own["dead"] == (codes.amax(dim=(0, 1)) == 0).sum()
    edit = Intervention(site.name, Reconstruct(dictionary))
    edited = rollout(policy, seeds, interventions=[edit], **world)
    assert own["mean_return"] == pytest.approx(edited.readouts["return"].mean(), abs=1e-4)

    for feature, examples in result.gallery.by_feature().items():
        assert examples[0].activation == pytest.approx(
            float(codes[..., feature - 1].max()), abs=1e-4
        )
        assert len({each.seed for each in examples}) == len(examples)
        for each in examples:
            at = (each.seed - 10000, each.step)
            value = site.by_unit(episodes.cache[site.name][at][None])[0, each.place]
            assert dictionary.encode(value)[feature - 1] == pytest.approx(each.activation, abs=1e-4)
            if kind != "dict":
                assert each.obs[0].equal(episodes.observations[at])


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(3, 8, 8), (4, 8, 8), (12, 12)])
def test_frames_are_drawn_for_images(shape):
    frames = normal(8, 5, *shape)
    net = nn.Sequential(
        nn.Flatten(), nn.Linear(frames[0, 0].numel(), 4), nn.Tanh(), nn.Linear(4, 2)
    )
    result = features(HookedMesaPolicy(net, obs_shape=shape), observations=frames, steps=10)
    assert list(result.figures()) == ["reconstructions", "feature-frames"]
    drawn = result.plot("feature-frames").axes[0].images[0].get_array()
    assert drawn.size == np.prod(shape)


@pytest.mark.slow
def test_a_feature_keeps_its_number_whatever_is_scored_and_through_a_file(quick):
    policy, env = policy_of("gru", discrete=True), walk("gru", True)
    result = features(policy, env=env, seeds=4)
    file = result.save("run") / "dictionary.safetensors"
    trial = Trial.of(policy, env=env, seeds=9, seed_start=5, sample=True).held_out()[1]
    finder = Directions(trial.fitted(policy), policy.site(result.dictionary.layer), trial)
    for name in ("feature:3", f"{file}:3"):
        found = finder.find(name)[1].directions[:, 0]
        torch.testing.assert_close(found, result.dictionary.directions[:, 2])
    for analysis, name in ((steer, "feature:1"), (steer, f"{file}:1")):
        assert name in set(
            analysis(policy, name, strengths=[1], env=env, seeds=4).cells["direction"]
        )
    assert (
        len(ablate(policy, directions=["feature:1", "feature:2"], env=env, seeds=4).to_frame()) >= 2
    )
    for name, message in (
        ("feature:0", "between 1 and 24"),
        ("feature:x", "not"),
        (file, "Pick one"),
    ):
        with pytest.raises(InputError, match=message):
            finder.find(name)


def test_the_fit_is_the_same_on_any_number_of_threads():
    rows, before, found = normal(2000, 64), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            found.append(
                dictionary_fit.fit_dictionary(rows, dictionary_fit.FitSettings(256, 8, 20))
            )
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    assert found[0].directions.equal(found[1].directions)


class Unseeded(Walk):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=None)


def test_a_number_is_refused_where_no_fit_would_repeat(quick):
    policy = policy_of("residual")
    assert "use FILE:N" in " ".join(features(policy, env=Unseeded, seeds=4).run.notes)
    with pytest.raises(InputError, match="FILE:N"):
        steer(policy, "feature:1", env=Unseeded, seeds=4)


def test_fitting_episodes_never_score(quick):
    world = {"policy": policy_of("residual"), "env": walk("residual")}
    settings = features(**world, seeds=8, seed_start=30060).run.settings
    assert (settings["seed_start"], settings["seeds"]) == (30064, 4)
    with pytest.raises(InputError, match="cannot score"):
        features(**world, seeds=8, seed_start=30000)


def test_a_site_that_does_nothing_or_never_varies_is_said_to(quick):
    policy, env = random_policy((4, 8, 8, 2)), walk("vector")
    policy.net[2].weight.data[:] = 0
    result = features(policy, layer="net.1", env=env, seeds=8)
    assert not result.site_matters and "Even replacing net.1" in str(result)
    with pytest.raises(InputError, match="never varies"):
        features(policy, layer="net.3", env=env, seeds=8)


@pytest.mark.parametrize(
    "options", [{"size": 0}, {"active": 9}, {"size": 2, "active": 3}, {"steps": 0}]
)
def test_bad_sizes_are_refused(options):
    with pytest.raises(InputError, match="must be between"):
        features(random_policy((4, 8, 2)), env=walk("vector"), **options)


def test_an_edit_in_coordinates_changes_only_those():
    value, donated, basis = normal(3, 3), normal(3, 3, seed=1), Basis.random(3, 2)
    torch.testing.assert_close(
        InFeatures(basis, Replace())(value, donated), ReplaceSubspace(basis)(value, donated)
    )
    axes = Dictionary(torch.eye(3), torch.eye(3), torch.zeros(3), torch.ones(3), active=2)
    edited = InFeatures(axes, Replace([1]))(torch.tensor([2.0, 4, 3]), torch.tensor([9.0, 0, 7]))
    assert edited.tolist() == [2, 1, 3]


def test_a_stored_dictionary_loads_and_saves_to_the_same_bytes(tmp_path):
    stored = DATA / "version-2" / "dictionary.safetensors"
    dictionary = load_dictionary(stored)
    assert (dictionary.layer, dictionary.active, dictionary.size) == ("net.1", 2, 3)
    codes = dictionary.encode(torch.tensor([4.0, 3.0]))
    assert codes.tolist() == pytest.approx([3, 0, 5.1])
    assert dictionary.decode(codes).tolist() == pytest.approx([7.06, 3.08])
    save_dictionary(dictionary, "copy.safetensors")
    assert (tmp_path / "copy.safetensors").read_bytes() == stored.read_bytes()
    with pytest.raises(InputError, match="exists"):
        save_dictionary(dictionary, "copy.safetensors")


@pytest.mark.parametrize(
    ("version", "tensors", "fields", "message"),
    [
        (2, {}, {}, "Upgrade"),
        (1, {"bias": torch.zeros(2)}, {}, "shapes"),
        (1, {"mean": torch.full((2,), torch.nan)}, {}, "finite"),
        (1, {"directions": torch.ones(2, 3)}, {}, "length 1"),
        (1, {"other": torch.ones(1)}, {}, "damaged"),
        (1, {}, {"active": 4}, "between 1 and 3"),
        (1, {}, {"active": 1.5}, "whole number"),
    ],
)
def test_a_damaged_dictionary_is_refused(tmp_path, version, tensors, fields, message):
    good = load_dictionary(DATA / "version-2" / "dictionary.safetensors").tensors()
    fields = {"layer": None, "active": 2} | fields
    (tmp_path / "bad").write_bytes(container.encode("dictionary", version, good | tensors, fields))
    with pytest.raises(InputError, match=message):
        load_dictionary("bad")


def test_a_basis_is_no_dictionary():
    save_basis(Basis.random(2, 1), "basis.safetensors")
    with pytest.raises(InputError, match="it is a basis"):
        load_dictionary("basis.safetensors")


def test_a_convolutions_feature_is_marked_where_it_peaked():
    frames = torch.zeros(8, 5, 2, 10, 12)
    frames[:, :, 1, 2, 7] = 1 + normal(8, 5).abs()
    net = nn.Sequential(nn.Conv2d(2, 4, 1), nn.Tanh(), nn.Flatten(), nn.Linear(480, 2))
    net[0].weight.data = normal(4, 2, 1, 1)
    policy = HookedMesaPolicy(net, obs_shape=(2, 10, 12))
    result = features(policy, layer="net.0", observations=frames, size=2, active=1, steps=100)
    [ring] = result.plot("feature-frames").axes[0].collections
    assert ring.get_offsets()[0].tolist() == pytest.approx([12 + 7, 2])
