import gymnasium
import pytest
import torch

from hookedmesa import ablate, decision_transformer, evaluate, repair

pytestmark = pytest.mark.simulators
OPTIONS = {"env": "Pendulum-v1", "max_steps": 8}


@pytest.fixture(scope="module")
def model():
    from transformers import DecisionTransformerConfig, DecisionTransformerModel

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "n_layer": 2, "n_head": 2, "initializer_range": 0.5}
    return DecisionTransformerModel(
        DecisionTransformerConfig(state_dim=3, act_dim=1, max_ep_len=50, **sizes)
    ).eval()


def own_loop(model, seed):
    """With a growing history, cut to the context, and so with no padding."""
    env, states, actions, left = gymnasium.make("Pendulum-v1"), [], [], [-20.0]
    obs, _ = env.reset(seed=seed)
    for step in range(8):
        states, actions = [*states, torch.tensor(obs)], [*actions, torch.zeros(1)]
        given = torch.stack(states), torch.stack(actions), torch.tensor(left)[:, None].float() / 10
        seen, sent, to_go, times = (each[None, -3:] for each in (*given, torch.arange(step + 1)))
        actions[-1] = model(seen, sent, None, to_go, times).action_preds[0, -1].detach()
        obs, reward, *_ = env.step(actions[-1].numpy())
        left.append(left[-1] - reward)
    return left[0] - left[-1]


def test_a_decision_transformer_equals_its_own_loop_and_has_heads(model):
    policy = decision_transformer(model, target_return=-20, context=3, scale=10)
    returns = evaluate(policy, seeds=range(3), **OPTIONS).readouts["return"]
    assert returns == pytest.approx([own_loop(model, seed) for seed in range(3)], 1e-4)
    assert policy.site("net.model.encoder.h.1.attn.pattern").shape == (2, 9, 9)
    result = ablate(policy, layer="net.model.encoder.h.1.attn.tokens", seeds=8, **OPTIONS)
    effects = result.to_frame().set_index("target")["effect"].abs()
    # The last token is the action that is still to be chosen, and nothing may attend to it.
    assert effects["token 8"] < 1e-4 < effects["token 7"]
    assert "query 7" in result.figures()["attention"]().get_suptitle()


def test_its_repair_has_no_file(model):
    policy = decision_transformer(model, target_return=-20, context=3, scale=10)
    result = repair(policy, seeds=8, budget=4000, **OPTIONS)
    assert result.repaired and not result.other_files()
