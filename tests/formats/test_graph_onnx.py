"""ONNX graphs that torch does not write, held against onnx's reference evaluator."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper, parser
from onnx.reference import ReferenceEvaluator

from hookedmesa import HookedMesaPolicy, InputError
from tests.helpers import normal

load = HookedMesaPolicy.from_pretrained
OBS = normal(5, 6)


def written(ends, body, opset=18, **weights):
    """A weight is given as its values, or as the shape of random ones."""
    model = parser.parse_model(
        f'<ir_version: 9, opset_import: ["": {opset}]> g {ends} {{ {body} }}'
    )
    for seed, (name, given) in enumerate(weights.items()):
        values = normal(*given, seed=seed + 1).numpy() if isinstance(given, tuple) else given
        values = np.float32(values) if isinstance(values, float) else np.asarray(values)
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
    onnx.save(model, "m.onnx")
    return model


def reference(model, **inputs):
    results = ReferenceEvaluator(model).run(None, {k: v.numpy() for k, v in inputs.items()})
    return [torch.tensor(result.copy()) for result in results]


@pytest.mark.parametrize(
    ("body", "weights"),
    [
        ("y = Slice(h, a, b, c, d)", {"a": [-1], "b": [-99], "c": [3], "d": [-2]}),
        ("y = Gather<axis=2>(h, i)", {"i": [[-1, 0], [2, 2]]}),
        ("i = ArgMax<axis=3>(h) y = GatherElements<axis=3>(h, i)", {}),
        ("y = GatherElements<axis=3>(h, i)", {"i": [[[[-1, 0]] * 3] * 2]}),
        ("r = Relu(h) y = LpNormalization<axis=1>(r)", {}),
        ("y = CumSum<exclusive=0, reverse=0>(h, a)", {"a": 2}),
        ('y = Conv<auto_pad="SAME_LOWER", strides=[2, 1]>(h, k)', {"k": (3, 2, 2, 2)}),
        ("y = Conv<pads=[0, 1, 2, 0], dilations=[2, 1]>(h, k)", {"k": (3, 2, 2, 2)}),
        ("y = MaxPool<kernel_shape=[2, 2], pads=[1, 0, 0, 1]>(h)", {}),
        ("y = AveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(h)", {}),
        ("y = GlobalMaxPool(h)", {}),
        ('y = Pad<mode="reflect">(h, p)', {"p": [0, 0, 1, 2, 0, 0, 0, 1]}),
        ("y = Pad(h, p, v)", {"p": [0, 1, 0, 0, 0, 0, 0, 2], "v": 3.0}),
        ("y = Tile(h, t)", {"t": [1, 2, 1, 3]}),
        ("y = ReduceL2<keepdims=0>(h, a)", {"a": [1, 3]}),
        ("y = PRelu(h, s)", {"s": (2, 1, 1)}),
        ("y = PRelu(h, s)", {"s": (4,)}),
        ("y = HardSigmoid(h)", {}),
        ("t = Transpose<perm=[0, 1, 3, 2]>(h) y = MatMul(h, t)", {}),
        ("a, y = Split<axis=2, num_outputs=2>(h)", {}),
        ("y = InstanceNormalization(h, s, b)", {"s": (2,), "b": (2,)}),
        ("i = Cast<to=7>(h) j = Div(i, n) y = Cast<to=1>(j)", {"n": [-2]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_operator_on_each_row(body, weights):
    start = "g = Gemm<alpha=0.5, beta=2.0>(x, w, bias) h = Reshape(g, shape)"
    shared = {"w": (6, 24), "bias": (1, 24), "shape": [0, 2, 3, -1]}
    model = written("(float[1, 6] x) => (float y)", f"{start} {body}", **shared, **weights)
    expected = torch.stack([reference(model, x=row[None])[0].flatten() for row in OBS])
    torch.testing.assert_close(load("m.onnx")(OBS), expected, atol=1e-5, rtol=1e-4)


def test_the_mean_is_split_from_a_layer_that_also_gives_the_spread():
    body = "h = MatMul(x, w) a, b = Split<axis=-1>(h) y = Tanh(a)"
    model = written("(float[1, 6] x) => (float y)", body, 11, w=(6, 4))
    policy = load("m.onnx")
    assert [layer.out_features for layer in policy.net] == [2]
    torch.testing.assert_close(policy(OBS), reference(model, x=OBS)[0])


def test_a_mean_far_from_zero_is_not_rounded():
    body = "c = Sub(x, mean) f = Cast<to=1>(c) y = MatMul(f, w)"
    model = written("(double[1, 6] x) => (float y)", body, mean=np.full(6, 1e8 + 0.3), w=(6, 2))
    obs = OBS.double() + 1e8
    torch.testing.assert_close(load("m.onnx")(obs), reference(model, x=obs)[0])


def test_a_deterministic_output_is_preferred_to_a_sampled_one():
    ends = "(float[N, 6] obs_0) => (float version, float actions, float deterministic_actions)"
    body = """version = Identity(three) mean = MatMul(obs_0, w) noise = RandomNormalLike(mean)
        spread = Mul(noise, std) drawn = Add(mean, spread) a = Clip(drawn, low, three)
        actions = Div(a, three) b = Clip(mean, low, three) deterministic_actions = Div(b, three)"""
    model = written(ends, body, w=(6, 2), three=3.0, low=-3.0, std=0.6)
    step = load("m.onnx").step(OBS, None)
    torch.testing.assert_close(step.action, reference(model, obs_0=OBS)[2])
    torch.testing.assert_close(step.distribution.stddev, torch.full((5, 2), 0.2))


@pytest.mark.parametrize("allows", [True, False])
def test_an_input_is_an_action_mask_only_if_ones_allow(allows):
    ends = "(float[N, 6] obs, float[N, 3] action_masks) => (int64 discrete_actions)"
    forbidden = "Sub(one, action_masks)" if allows else "Identity(action_masks)"
    body = f"""logits = MatMul(obs, w) off = {forbidden} cost = Mul(off, big)
        left = Sub(logits, cost) discrete_actions = ArgMax<axis=1, keepdims=0>(left)"""
    model = written(ends, body, w=(6, 3), one=1.0, big=1e8)
    policy, mask = load("m.onnx"), torch.tensor([[0.0, 1, 1], [1, 0, 0]]).repeat(3, 1)[:5]
    assert policy.head.masked == allows
    found = (
        policy.step(OBS, None, mask=mask)
        if allows
        else policy.step({"obs": OBS, "action_masks": mask}, None)
    )
    assert found.action.equal(reference(model, obs=OBS, action_masks=mask)[0])


def test_a_state_that_nothing_reads_is_no_memory():
    ends = "(float[N, 6] obs, float[N] state_ins) => (float output, float state_outs)"
    model = written(ends, "output = MatMul(obs, w) state_outs = Identity(state_ins)", w=(6, 2))
    expected = reference(model, obs=OBS, state_ins=torch.zeros(5))[0]
    torch.testing.assert_close(load("m.onnx")(OBS), expected)


@pytest.mark.parametrize(
    ("flag", "kept"),
    [
        ("episode_start", "on = Greater(episode_start, zero) kept = Where(on, learned, h_in)"),
        ("is_init", "on = Greater(is_init, zero) kept = Where(on, seen, h_in)"),
        ("mask", "off = Sub(one, mask) kept = Mul(h_in, off)"),
    ],
    ids=["learned start", "filled with the first frame", "mask of ended episodes"],
)
def test_a_flag_for_new_episodes_does_all_that_it_did(flag, kept):
    ends = f"(float[1, 6] obs, float[1, 3] h_in, float[1, 1] {flag}) => (float a, float h_out)"
    body = f"seen = MatMul(obs, w) {kept} s = Add(seen, kept) h_out = Tanh(s) a = MatMul(h_out, m)"
    model = written(ends, body, w=(6, 3), m=(3, 2), learned=(1, 3), zero=0.0, one=1.0)
    policy, state, h = load("m.onnx"), None, torch.zeros(5, 3)
    for step in range(3):
        obs, starts = OBS.roll(step, 0) / 4, torch.full((5, 1), float(step == 0))
        expected, h = reference(model, obs=obs, h_in=h, **{flag: starts})
        found = policy.step(obs, state)
        state = found.state
        torch.testing.assert_close(found.action, expected)


def test_a_past_action_is_not_fed_from_a_deviation_of_its_size():
    ends = "(float[N, 6] obs, float[N, 2] last_action) => (float a, float b)"
    body = "x = Concat<axis=1>(obs, last_action) a = MatMul(x, w) s = MatMul(x, m) b = Exp(s)"
    model = written(ends, body, w=(8, 2), m=(8, 2))
    obs = {"obs": OBS, "last_action": OBS[:, :2]}
    torch.testing.assert_close(load("m.onnx")(obs), reference(model, **obs)[0])


def test_a_mask_that_the_critic_reads_stays_in_the_observation():
    ends = "(float[N, 6] obs, float[N, 3] action_masks) => (float logits, float value)"
    body = """l = MatMul(obs, w) off = Mul(action_masks, big) logits = Add(l, off)
        x = Concat<axis=1>(obs, action_masks) value = MatMul(x, m)"""
    model = written(ends, body, w=(6, 3), m=(9, 1), big=1e8)
    obs = {"obs": OBS, "action_masks": torch.tensor([[0.0, 1, 1]] * 5)}
    step = load("m.onnx").step(obs, None)
    torch.testing.assert_close(step.value, reference(model, **obs)[1][:, 0])


LSTM = "y, h1, c1 = LSTM<hidden_size=2>(x, w, r, b, , h0, c0) action = MatMul(y, m)"
LSTM_INPUTS = "(float[1, 1, 6] x, float[1, 1, 2] h0, float[1, 1, 2] c0)"
LSTM_WEIGHTS = {"w": (1, 8, 6), "r": (1, 8, 2), "b": (1, 16), "m": (2, 2)}


def test_states_are_paired_by_what_they_are_and_not_by_their_order():
    model = written(f"{LSTM_INPUTS} => (float c1, float h1, float action)", LSTM, **LSTM_WEIGHTS)
    policy, state, h, c = load("m.onnx"), None, torch.zeros(1, 1, 2), torch.zeros(1, 1, 2)
    for obs in OBS:
        c, h, expected = reference(model, x=obs[None, None], h0=h, c0=c)
        step = policy.step(obs, state)
        state = step.state
        torch.testing.assert_close(step.action, expected.flatten())


def test_a_memory_without_its_next_value_is_refused():
    written(f"{LSTM_INPUTS} => (float action, float h1)", LSTM, **LSTM_WEIGHTS)
    with pytest.raises(InputError, match="c0 is a memory"):
        load("m.onnx")


def test_an_attribute_that_is_not_understood_stops_the_load():
    body = LSTM.replace("hidden_size=2", "hidden_size=2, clip=1.0")
    written(f"{LSTM_INPUTS} => (float action, float h1, float c1)", body, **LSTM_WEIGHTS)
    with pytest.raises(InputError, match="recurrent layer with clip"):
        load("m.onnx")


@pytest.mark.parametrize(
    "body",
    [
        "y = Expand(h, huge)",
        "y = Tile(h, huge)",
        "c = ConstantOfShape(huge) y = Add(h, c)",
        "c = Range(zero, many, one) y = Add(h, c)",
        "y = Pad(h, pads)",
        " ".join(f"h{'x' * (n + 1)} = Concat<axis=1>(h{'x' * n}, h{'x' * n})" for n in range(40)),
    ],
    ids=lambda body: body[:20],
)
def test_a_small_graph_cannot_ask_for_huge_values(body):
    numbers = {"zero": 0, "one": 1, "many": 2**40, "huge": [2**40, 2], "pads": [0, 0, 2**40, 0]}
    written("(float[1, 6] x) => (float y)", f"h = MatMul(x, w) {body}", w=(6, 2), **numbers)
    with pytest.raises(InputError, match="limit"):
        load("m.onnx")


def test_weights_come_only_from_the_models_folder():
    model = written("(float[1, 6] x) => (float y)", "y = MatMul(x, w)", w=(6, 2))
    expected = reference(model, x=OBS)[0]
    Path("inner").mkdir()
    onnx.save(
        model, "inner/m.onnx", save_as_external_data=True, location="m.data", size_threshold=0
    )
    policy = load("inner/m.onnx")
    torch.testing.assert_close(policy(OBS), expected)
    assert str(Path("inner/m.data").resolve()) in policy.info.inputs
    Path("inner/m.data").rename("m.data")
    model = onnx.load("inner/m.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../m.data"
    Path("inner/m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="leaves the model's folder"):
        load("inner/m.onnx")


def test_a_policys_sha256_covers_the_files_beside_it():
    model = written("(float[1, 6] x) => (float y)", "y = MatMul(x, w)", w=(6, 2))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    digests = set()
    for weight, mean in ((1, 0), (2, 0), (2, 1), (2, 1)):
        np.full(12, weight, np.float32).tofile("m.data")
        np.savez("statistics.npz", mean=np.full(6, mean), var=np.ones(6))
        digests.add(load("m.onnx", normalizer="statistics.npz").info.sha256)
    assert len(digests) == 3
