"""Other projects' files, which are not ours to ship. HOOKEDMESA_POLICIES names their folder.

Each subfolder has a policy, and an expected.json with `file`, `observations`, `actions`, `env_id`
and `returns`.
"""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from hookedmesa import HookedMesaPolicy, InputError, evaluate

ROOT = Path(os.environ.get("HOOKEDMESA_POLICIES", "unset")).resolve()
pytestmark = pytest.mark.skipif(
    "HOOKEDMESA_POLICIES" not in os.environ,
    reason="set HOOKEDMESA_POLICIES to a folder of public policy files",
)


@pytest.mark.parametrize(
    "name", sorted(path.parent.name for path in ROOT.glob("*/expected.json")) or ["missing"]
)
def test_actions_and_returns(name):
    expected = json.loads((ROOT / name / "expected.json").read_text())
    path = ROOT / name / expected["file"]
    if "RECURRENT" in expected["architecture"]:
        with pytest.raises(InputError, match=r"recurrent \(LSTM"):
            HookedMesaPolicy.from_pretrained(path)
        return
    policy = HookedMesaPolicy.from_pretrained(
        path, activation="tanh" if expected["framework"] == "cleanrl" else None
    )
    np.testing.assert_allclose(
        policy(expected["observations"]).detach(), expected["actions"], atol=1e-4
    )
    if expected["returns"]:
        returns = evaluate(policy, env=expected["env_id"], seeds=8, seed_start=0).readouts["return"]
        np.testing.assert_allclose(returns, expected["returns"], rtol=1e-3, atol=0.01)


@pytest.mark.parametrize(
    ("file", "option"),
    [
        ("sb3-ppo-acrobot-vecnorm/Acrobot-v1.zip", "normalizer="),
        ("rslrl-aliengo-checkpoint/model_7999.pt", "activation="),
    ],
)
def test_a_file_taken_from_its_folder_names_what_is_missing(file, option):
    with pytest.raises(InputError, match=option):
        HookedMesaPolicy.from_pretrained(shutil.copy(ROOT / file, "."))
