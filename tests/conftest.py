import os

import pytest
import torch
from hypothesis import settings

from benchmarks.planted_pairs import walk_to_basin
from hookedmesa import HookedMesaPolicy, fine_tune, patch, rollout
from tests import shapes

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patcher:
        patcher.setenv("HOOKEDMESA_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def empty_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def shapes_checked_afresh():
    shapes.calls.clear()


@pytest.fixture
def small():
    return HookedMesaPolicy.from_pretrained("small-signature-terminal")


@pytest.fixture(scope="session")
def planted_pair():
    """A Small policy, and a copy whose second Linear layer walks to the basin: locus net.3."""
    policy = HookedMesaPolicy.from_pretrained("small-signature-terminal")
    runs = [
        rollout(HookedMesaPolicy.from_pretrained(n)) for n in (policy.info.name, "small-reward")
    ]
    states = torch.cat([run.observations[run.alive] for run in runs]).float()
    return policy, fine_tune(policy, states, walk_to_basin, ["net.2"], 300, 4e-3)


@pytest.fixture(scope="session")
def planted_result(planted_pair):
    return patch(planted_pair, seeds=16)
