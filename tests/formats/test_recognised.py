"""Files that cannot be read are told how to export, and a pickle of Flax's runs no code."""

import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest

from hookedmesa import HookedMesaPolicy, InputError

load = HookedMesaPolicy.from_pretrained


def test_keras():
    with zipfile.ZipFile("a.keras", "w") as archive:
        archive.writestr("model.weights.h5", b"\x89HDF")
    Path("a.h5").write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(40))
    for name in ("a.keras", "a.h5"):
        with pytest.raises(InputError, match=r"Keras file.*model\.export"):
            load(name)


def test_rllib():
    Path("run/checkpoint_000003").mkdir(parents=True)
    Path("run/checkpoint_000003/rllib_checkpoint.json").write_text('{"type": "Algorithm"}')
    with pytest.raises(InputError, match=r"RLlib checkpoint.*forward_inference"):
        load("run")


class _Marks:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_a_pickle_of_parameters_is_read_as_data():
    layers = {f"Dense_{n}": {"kernel": np.full((2, 2), n + 1.0)} for n in range(2)}
    Path("params.pkl").write_bytes(pickle.dumps({"params": layers, "extra": _Marks()}))
    policy = load("params.pkl", activation="relu", head="identity")
    assert policy([1.0, 1.0]).tolist() == [8, 8] and not Path("ran").exists()


def test_a_trunk_beside_the_actor_is_not_left_out():
    dense = {"Dense_0": {"kernel": np.eye(2)}}
    tree = {"params": {"actor": dense, "encoder": {"Conv_0": {"kernel": np.ones((1, 2, 2))}}}}
    Path("params.pkl").write_bytes(pickle.dumps(tree))
    with pytest.raises(InputError, match=r"not understood \(encoder\)"):
        load("params.pkl", activation="relu", head="identity")


def test_heads_on_one_trunk_are_told_apart_and_statistics_beside_them_are_asked_about():
    kernels = [np.eye(2), np.full((2, 1), 3.0), np.ones((2, 2))]
    layers = {f"Dense_{n}": {"kernel": kernel} for n, kernel in enumerate(kernels)}
    Path("params.pkl").write_bytes(pickle.dumps({"params": layers, "obs_mean": np.ones(2)}))
    with pytest.raises(InputError, match="obs_mean"):
        load("params.pkl", activation="relu", head="identity")
    policy = load("params.pkl", activation="relu", head="identity", normalizer="none")
    action, cache = policy.run_with_cache([1.0, 1.0])
    assert action.tolist() == [2, 2] and cache["value"].item() == 6


@pytest.mark.parametrize(
    "between",
    [
        {"scale": np.full(3, 5.0), "bias": np.zeros(3)},
        {"Dense_0": {"kernel": np.eye(3)}},
        {"kernel": np.eye(3), "gain": np.full(3, 5.0)},
    ],
    ids=["norm", "block", "dense of its own"],
)
def test_no_part_of_a_flax_sequential_is_left_out(between):
    layers = {"layers_0": {"kernel": np.eye(2, 3)}, "layers_10": {"kernel": 3 * np.eye(3, 2)}}
    Path("params.pkl").write_bytes(pickle.dumps({"params": layers}))
    assert load("params.pkl", activation="relu", head="identity")([1.0, -1.0]).tolist() == [3, 0]
    Path("params.pkl").write_bytes(pickle.dumps({"params": layers | {"layers_2": between}}))
    with pytest.raises(InputError, match=r"not understood \(layers_2"):
        load("params.pkl", activation="relu", head="identity")
