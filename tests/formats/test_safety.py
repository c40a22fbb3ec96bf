"""Files that would run code, or unpack without end. The payload only makes a folder here."""

import base64
import io
import json
import os
import pickle
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.serialization import config

from hookedmesa import HookedMesaPolicy, InputError, patch, train
from hookedmesa.errors import MAX_FILE_BYTES
from hookedmesa.formats import archives
from tests.formats.exports import export, mlp
from tests.helpers import random_policy

load = HookedMesaPolicy.from_pretrained


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def torch_bytes(value, **options):
    stream = io.BytesIO()
    torch.save(value, stream, **options)
    return stream.getvalue()


def zip_bytes(members):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return stream.getvalue()


def sb3_zip(weights):
    space = {":type:": "Box", ":serialized:": base64.b64encode(PICKLE).decode()}
    data = {
        "policy_class": {"__module__": "stable_baselines3.dqn"},
        "observation_space": space,
        "action_space": space,
    }
    return zip_bytes({"data": json.dumps(data), "policy.pth": weights})


PICKLE = pickle.dumps(Payload())
WEIGHTS = random_policy().net.state_dict()
Q_NETWORK = torch_bytes({f"q_net.q_net.{key}": value for key, value in WEIGHTS.items()})


def test_the_payload_does_run_under_plain_pickle():
    pickle.loads(PICKLE)
    assert Path("ran").exists()


@pytest.mark.parametrize(
    "content",
    [
        PICKLE,
        torch_bytes({"policy_config": Payload()}),
        torch_bytes({"model_state_dict": Payload()}, _use_new_zipfile_serialization=False),
        sb3_zip(torch_bytes(Payload())),
        sb3_zip(Q_NETWORK),
        zip_bytes({"m/data.pkl": PICKLE, "m/constants.pkl": PICKLE}),
    ],
    ids=["pickle", "torch", "legacy torch", "SB3 weights", "SB3 spaces", "TorchScript"],
)
def test_a_policy_file_runs_no_code(content):
    Path("file").write_bytes(content)
    with pytest.raises(InputError):
        load("file")
    assert not Path("ran").exists()


def test_no_other_file_runs_code():
    torch.save(WEIGHTS, "weights.pt")
    Path("statistics.pkl").write_bytes(PICKLE)
    Path("small-reward.checkpoint").write_bytes(torch_bytes(Payload()))
    np.save("observations.npy", np.array([Payload()]))
    for attempt in (
        lambda: load("weights.pt", activation="tanh", normalizer="statistics.pkl"),
        lambda: patch(("small-reward", "small-reward"), observations="observations.npy"),
        lambda: train("small", "reward", checkpoints="."),
    ):
        with pytest.raises(InputError):
            attempt()
    assert not Path("ran").exists()


@pytest.mark.parametrize("wrap", [lambda inner: inner, sb3_zip], ids=["plain", "nested"])
def test_an_archive_that_unpacks_past_the_limit_is_refused(wrap, monkeypatch):
    monkeypatch.setattr(archives, "MAX_FILE_BYTES", 2**20)
    Path("file").write_bytes(wrap(zip_bytes({"m/data.pkl": bytes(2**21)})))
    with pytest.raises(InputError, match="unpacks past the limit"):
        load("file")


def test_a_small_file_cannot_claim_huge_weights():
    torch.save({"0.weight": torch.zeros(1).expand(MAX_FILE_BYTES, 1000)}, "weights.pt")
    with pytest.raises(InputError, match="limit"):
        load("weights.pt", activation="tanh")


def edited(path, ending, old, new):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    # TorchScript renames a class that this process has compiled in another shape.
    [name] = [n for n in members if re.sub(r"/___torch_mangle_\d+", "", n).endswith(ending)]
    assert old in members[name]
    path.write_bytes(zip_bytes(members | {name: members[name].replace(old, new)}))
    return path


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ('__import__("os").mkdir("ran")', "cannot read"),
        ('torch.save(input, "ran")', "torch.save"),
        ("self.__class__.__init__", "cannot read"),
        ("while True: pass", "limit"),
        ("for _ in range(1000000000000): pass", "limit"),
        ("x = [1]\n    while True: x = torch.add(x, x)", "too long"),
        ("x = 2\n    while True: x = torch.mul(x, x)", "too large"),
        ("torch.ones([100000, 100000])", "limit"),
        ("self.forward(input)", "recursion"),
    ],
)
def test_torchscript_code_is_followed_within_limits(statement, message):
    path = export("script", mlp()[:1], None)
    edited(path, "linear.py", b"    return", f"    {statement}\n    return".encode())
    with pytest.raises(InputError, match=message):
        load(path)
    assert not Path("ran").exists()


def test_a_pt2_file_is_neither_evaluated_nor_unpickled():
    path = export("pt2", mlp(), torch.zeros(1, 6))
    guards = json.dumps({"guards_code": ['__import__("os").mkdir("ran")']})[1:-1]
    load(edited(path, "model.json", b'"guards_code": []', guards.encode()))
    edited(path, "weights_config.json", b'"use_pickle": false', b'"use_pickle": true')
    with pytest.raises(InputError, match="could run code"):
        load(path)
    assert not Path("ran").exists()


def test_a_flipped_bit_in_a_torch_files_weights_is_noticed():
    content = bytearray(torch_bytes(WEIGHTS))
    content[content.index(WEIGHTS["0.weight"].numpy().tobytes())] ^= 1
    Path("weights.pt").write_bytes(content)
    with pytest.raises(InputError, match="checksum"):
        load("weights.pt", activation="tanh", head="identity")


def test_a_torch_file_without_checksums_loads():
    with config.patch({"save.compute_crc32": False}):
        torch.save(WEIGHTS, "weights.pt")
    policy = load("weights.pt", activation="tanh", head="identity")
    assert policy.net[0].weight.equal(WEIGHTS["0.weight"])
