import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from gymnasium.wrappers.utils import RunningMeanStd
from stable_baselines3.common import running_mean_std

from hookedmesa import InputError
from hookedmesa.formats.inert_pickle import read_pickle
from hookedmesa.formats.normalizers import read_normalizer

OBS = np.array([5.0, -1.0])
MEAN = [1.0, 1.0]


def written(fields, suffix=".json"):
    path = Path(f"statistics{suffix}")
    if suffix == ".npz":
        np.savez(path, **fields)
    else:
        path.write_text(json.dumps(fields))
    return path


@pytest.mark.parametrize("suffix", [".json", ".npz"])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"mean": MEAN, "std": [2, 4]}, [2, -0.5]),
        ({"mean": MEAN, "var": [3, 15], "epsilon": 1}, [2, -0.5]),
        ({"obs_mean": MEAN, "obs_var": [4, 16], "obs_count": 9, "ret_var": 3}, [2, -0.5]),
        ({"mean": MEAN, "var": [4, 16], "std": [2, 4], "clip_obs": 1.5}, [1.5, -0.5]),
        ({"mean": MEAN, "std": [2, 4], "epsilon": 1e-8}, [2, -0.5]),
        ({"mean": MEAN, "std": [2, 4], "norm_obs": False}, OBS),
    ],
)
def test_fields_under_their_usual_names(fields, expected, suffix):
    np.testing.assert_allclose(read_normalizer(written(fields, suffix)).apply(OBS), expected, 1e-6)


def test_vec_normalizes_own_nesting():
    path = written({"obs_rms": {"mean": MEAN, "var": [4, 16]}, "ret_rms": {}, "clip_obs": 1})
    np.testing.assert_allclose(read_normalizer(path).apply(OBS), [1, -0.5])


@pytest.mark.parametrize("suffix", [".json", ".npz"])
@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"scale": 2}, "'scale'"),
        ({"epsilon": 0.01}, "'epsilon' beside 'std'"),
        ({"var": [2, 4]}, "square root"),
        ({"clip": 1, "clip_obs": 2}, "twice"),
        ({"std": [-2, 4]}, "negative"),
    ],
)
def test_fields_that_leave_the_result_open_are_refused(more, cause, suffix):
    with pytest.raises(InputError, match=cause):
        read_normalizer(written({"mean": MEAN, "std": [2, 4], **more}, suffix))


def test_a_pickle_cannot_ask_for_more_memory_than_it_holds():
    with pytest.raises(ValueError, match="more objects"):
        read_pickle(b"\x80\x02N" + pickle.LONG_BINPUT + (2**24).to_bytes(4, "little") + b".")


@pytest.mark.parametrize(
    ("kind", "first"), [(RunningMeanStd, 40), (running_mean_std.RunningMeanStd, 10)]
)
def test_a_pickled_running_mean_std_is_clipped_as_its_library_does(kind, first):
    moments = kind(shape=(2,))
    moments.mean, moments.var = np.array(MEAN), np.array([0.01, 16])
    Path("obs_rms.pkl").write_bytes(pickle.dumps(moments))
    np.testing.assert_allclose(read_normalizer(Path("obs_rms.pkl")).apply(OBS), [first, -0.5], 1e-5)
    moments.gain = 2
    Path("obs_rms.pkl").write_bytes(pickle.dumps(moments))
    with pytest.raises(InputError, match="'gain'"):
        read_normalizer(Path("obs_rms.pkl"))
