"""Real exports, each held against the module that it was made from."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import PPO, SAC
from torch import nn
from torch.distributions import Categorical

from hookedmesa import HookedMesaPolicy, InputError, save_policy
from tests.formats import exports
from tests.formats.exports import EXPORTERS, export, mlp, seeded
from tests.helpers import normal

OBS = 3 * normal(5, 6)
# The newer ONNX exporter takes seconds, so it gets a few modules only.
QUICK = [name for name in EXPORTERS if name != "onnx dynamo"]
FAMILIES = ["script", "onnx 20", "pt2"]
load = HookedMesaPolicy.from_pretrained


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-5)


def loaded(exporter, module, example=OBS[:1], **options):
    return load(export(exporter, module, example), **options)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_an_mlp_is_a_sequential_with_its_normaliser_and_head(exporter):
    kinds = [nn.SiLU, nn.Mish, nn.GELU, nn.Softplus, nn.Softsign, nn.SELU, nn.Hardswish]

    def make():
        own = [nn.PReLU(8), nn.ELU(0.5), nn.GELU("tanh"), nn.ReLU(inplace=True), nn.Hardtanh()]
        pairs = [(each, nn.Linear(8, 8)) for each in (*(kind() for kind in kinds), *own)]
        last = (nn.LayerNorm(8, eps=0.1), nn.LeakyReLU(0.2), nn.Dropout())
        return exports.Normalised(*(module for pair in pairs for module in pair), *last)

    module = seeded(make)
    policy = loaded(exporter, module)
    layers = [layer for layer in module.actor if not isinstance(layer, nn.Dropout)]
    assert list(map(type, policy.net)) == list(map(type, layers))
    assert str(policy.head) == "tanh, scaled to [-1] .. [3]"
    assert_close(policy.obs_mean, module.mean[0])
    actions, cache = policy.run_with_cache(OBS)
    assert_close(actions, module(OBS))
    value = cache["input.normalized"]
    for index, layer in enumerate(layers):
        assert_close(cache[f"net.{index}"], value := layer(value.clone()))


@pytest.mark.parametrize("exporter", QUICK)
@pytest.mark.parametrize(
    "kind", [exports.Branched, exports.Dueling, exports.Attending, exports.History]
)
def test_a_graph_of_another_shape_takes_any_batch(exporter, kind):
    module = seeded(kind)
    assert_close(loaded(exporter, module)(OBS), module(OBS))


@pytest.mark.parametrize("exporter", ["trace", "onnx 20", "pt2"])
@pytest.mark.parametrize("kind", [exports.Attending, exports.History])
def test_an_export_for_a_batch_of_four(exporter, kind):
    module = seeded(kind)
    assert_close(loaded(exporter, module, OBS[:4])(OBS), module(OBS))


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(nn.Tanh())

    def forward(self, frames):
        return self.net(frames).mean(0, keepdim=True)


def test_a_first_axis_that_is_no_batch_stays_in_the_observation():
    module = seeded(Pooled)
    assert_close(loaded("onnx 20", module, OBS)(OBS[None]), module(OBS))


@pytest.mark.parametrize("exporter", ["script", "trace", "onnx dynamo", "pt2"])
def test_changes_in_place_reach_every_view(exporter):
    module = seeded(exports.InPlace)
    assert_close(loaded(exporter, module)(OBS), module(OBS))


@pytest.mark.parametrize("exporter", QUICK)
def test_images_come_with_their_channels_first_or_last(exporter):
    module, images = seeded(exports.Pixels), 255 * normal(4, 3, 8, 8).sigmoid()
    policy = loaded(exporter, module, images[:1])
    assert_close(policy(images), module(images))
    assert_close(policy(images.movedim(1, -1)), module(images))


@pytest.mark.parametrize(
    ("kind", "exporter"),
    [
        *((exports.Lstm, exporter) for exporter in EXPORTERS),
        *((exports.GruCell, exporter) for exporter in QUICK),
        *((exports.Buffered, exporter) for exporter in QUICK if "onnx" not in exporter),
    ],
)
@torch.no_grad()
def test_each_episode_of_a_batch_has_its_own_memory(kind, exporter):
    module, episodes = seeded(kind), normal(2, 4, 6)
    policy, state, found = load(export(exporter, module, OBS[:1], *module.start())), None, []
    for obs in episodes.unbind(1):
        step = policy.step(obs, state)
        state = step.state
        found.append(step.action)
    for episode, actions in zip(episodes, torch.stack(found, 1), strict=True):
        own = module.start()
        for obs, action in zip(episode, actions, strict=True):
            expected, *own = module(obs[None], *own) if own else [module(obs[None])]
            assert_close(action, expected[0])


class Smoothing(nn.Module):
    """One memory is named like a recurrent state, and the other is not."""

    def __init__(self):
        super().__init__()
        self.actor = mlp(nn.Tanh())
        self.register_buffer("hidden", torch.zeros(1, 6))
        self.register_buffer("previous", torch.zeros(1, 2))

    def forward(self, x):
        self.hidden[:] = (self.hidden + x) / 2
        self.previous = (self.previous + self.actor(self.hidden)) / 2
        return self.previous


class Resets(Smoothing):
    @torch.jit.export
    def reset_memory(self):
        self.hidden.fill_(1.0)
        self.previous = torch.zeros(1, 2)


class ResetsRows(Smoothing):
    @torch.jit.export
    def reset(self, dones):
        self.hidden[dones] = 1.0
        self.previous[dones] = 0.0


class Halves(Smoothing):
    @torch.jit.export
    def reset(self):
        self.previous *= 0.5


class ResetsTo(Smoothing):
    @torch.jit.export
    def reset(self, pose):
        self.previous[:] = pose


def saved_within_an_episode(module):
    module.requires_grad_(False)(OBS[:1])
    return export("script", module, None)


@pytest.mark.parametrize("make", [Resets, ResetsRows, lambda: nn.Sequential(Resets())])
def test_episodes_start_as_a_scripts_reset_leaves_it(make):
    policy, state = load(saved_within_an_episode(seeded(make))), None
    fresh = seeded(Resets)
    fresh.reset_memory()
    for obs in OBS:
        step = policy.step(obs, state)
        state = step.state
        assert_close(step.action, fresh(obs[None])[0])


class Clock(nn.Module):
    """Its buffer has the very shape of the indices that reset it."""

    def __init__(self):
        super().__init__()
        self.actor = mlp(nn.Tanh())
        self.register_buffer("phase", torch.zeros(1))

    def forward(self, x):
        self.phase += 1.0
        return self.actor(x + self.phase)

    @torch.jit.export
    def reset(self, env_ids):
        self.phase[env_ids] = 0.0


def test_a_reset_by_indices_is_not_taken_for_one_by_flags():
    policy = load(saved_within_an_episode(seeded(Clock)))
    assert_close(policy.step(OBS, None).action, seeded(Clock)(OBS))


@pytest.mark.parametrize(("kind", "cause"), [(Halves, "episode before"), (ResetsTo, "pose")])
def test_a_reset_that_gives_no_fixed_start_stops_the_load(kind, cause):
    with pytest.raises(InputError, match=f"reset method.*{cause}"):
        load(saved_within_an_episode(seeded(kind)))


@pytest.mark.parametrize("exporter", FAMILIES)
def test_layers_keep_their_names_and_take_hooks(exporter):
    module = seeded(exports.Branched)
    policy = loaded(exporter, module)
    found = policy.run_with_hooks(OBS, [("net.estimator_0_elu", lambda h, hook: h * 0.5)])
    module.estimator[1].register_forward_hook(lambda _, __, output: output * 0.5)
    assert_close(found, module(OBS))


@pytest.mark.parametrize("exporter", QUICK)
def test_a_value_head_reads_the_trunk_after_its_hooks(exporter):
    module = seeded(exports.ActorCritic)
    step = loaded(exporter, module).step(OBS, None, fwd_hooks=[("net.1", lambda h, hook: -h)])
    assert_close(step.value, module.vf(-module.trunk(OBS))[:, 0])
    assert_close(step.action, module.pi(-module.trunk(OBS)))


class Keyed(nn.Module):
    def __init__(self):
        super().__init__()
        self.position, self.goal = nn.Linear(6, 2), nn.Linear(3, 2)

    def forward(self, obs: dict[str, torch.Tensor]):
        return self.position(obs["position"] / 2).tanh() * self.goal(obs["goal"])


@pytest.mark.parametrize("exporter", ["script", "trace", "pt2"])
def test_a_dict_observation(exporter):
    module, obs = seeded(Keyed), {"position": OBS, "goal": normal(5, 3)}
    example = {key: part[:1] for key, part in obs.items()}
    assert_close(loaded(exporter, module, example)(obs), module(obs))


class Guide(nn.Module):
    """The wrapper in Stable-Baselines3's guide to exporting."""

    def __init__(self, algorithm, actions, deterministic=True):
        super().__init__()
        env = gymnasium.Env()
        env.observation_space, env.action_space = spaces.Box(-np.inf, np.inf, (6,)), actions
        options = {"buffer_size": 1} if algorithm is SAC else {}
        self.policy = algorithm("MlpPolicy", env, policy_kwargs={"net_arch": [8]}, **options).policy
        self.deterministic = deterministic
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.5)

    def forward(self, obs):
        return self.policy(obs, deterministic=self.deterministic)


@pytest.mark.parametrize("exporter", ["frozen", "onnx 20"])
@pytest.mark.parametrize(
    ("actions", "head"),
    [
        (spaces.Box(-2, 2, (1,)), "identity"),
        (spaces.Discrete(3), "argmax"),
        (spaces.MultiDiscrete([3, 2]), "argmax in groups of [3, 2]"),
        (spaces.MultiBinary(3), "binary"),
    ],
    ids=str,
)
def test_ppo_as_its_guide_exports_it(exporter, actions, head):
    module = seeded(Guide, PPO, actions)
    policy = loaded(exporter, module)
    step, (action, value, _) = policy.step(OBS, None), module(OBS)
    assert (str(policy.head), type(policy.net)) == (head, nn.Sequential)
    assert_close(step.action.float(), action.float())
    assert_close(step.value, value[:, 0])


@pytest.mark.parametrize("exporter", ["trace", "onnx 20"])
def test_a_sampled_output_gives_its_mean_and_spread(exporter):
    module = seeded(Guide, PPO, spaces.Box(-2, 2, (2,)), False)
    found = loaded(exporter, module).step(OBS, None)
    expected = module.policy.get_distribution(OBS).distribution
    assert_close(found.action, expected.mean)
    assert_close(found.distribution.stddev, expected.stddev)


def test_a_bare_tanh_has_no_bounds():
    module = seeded(Guide, SAC, spaces.Box(-2, 2, (2,)))
    path = export("frozen", module, OBS[:1])
    assert not load(path).head.has_bounds
    assert_close(load(path, action_bounds="-2,2")(OBS), 2 * module(OBS))
    with pytest.raises(InputError, match="records its own head"):
        load(path, head="clip")


@pytest.mark.parametrize("exporter", FAMILIES)
def test_a_final_softmax_gives_a_choice_and_its_odds(exporter):
    module = seeded(lambda: mlp(nn.Tanh(), outputs=3).append(nn.Softmax(-1)))
    step = loaded(exporter, module).step(OBS, None)
    assert_close(step.distribution.probs, module(OBS))
    assert step.action.equal(module(OBS).argmax(1))
    assert_close(loaded(exporter, module, head="identity")(OBS), module(OBS))


class Drawing(Pooled):
    def __init__(self, reads):
        super().__init__()
        self.reads = reads

    def forward(self, x):
        odds = Categorical(**{self.reads: self.net(x).softmax(-1)}, validate_args=False)
        return torch.multinomial(odds.probs, 1)


@pytest.mark.parametrize("exporter", ["trace", "onnx 20"])
def test_probabilities_that_are_used_as_logits_are_not_taken_for_the_odds(exporter):
    sound, doubled = seeded(Drawing, "probs"), seeded(Drawing, "logits")
    step = loaded(exporter, sound).step(OBS, None)
    assert_close(step.distribution.probs, sound.net(OBS).softmax(-1))
    policy = loaded(exporter, doubled)
    assert policy.distribution is None and policy(OBS).equal(step.action)


class NeverTheFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(nn.Tanh(), outputs=4)
        self.register_buffer("forbidden", torch.arange(4) == 0)

    def forward(self, x):
        return self.net(x).masked_fill(self.forbidden, -torch.inf).argmax(1)


@pytest.mark.parametrize("exporter", ["trace", "onnx 20"])
def test_an_action_that_is_always_masked(exporter):
    module = seeded(NeverTheFirst)
    assert loaded(exporter, module)(OBS).equal(module(OBS))


class Sorted(Pooled):
    def forward(self, x):
        return self.net(x.sort(1)[0])


class Conditional(Pooled):
    def forward(self, x):
        return self.net(x) if bool(x.sum() > 0) else -self.net(x)


class Noisy(Pooled):
    def forward(self, x):
        return self.net(x + torch.randn_like(x))


class Counting(Pooled):
    def __init__(self):
        super().__init__()
        self.steps = 0

    def forward(self, x):
        self.steps += 1
        return self.net(x) * self.steps


class ChangesACopy(Pooled):
    """The product lies in memory as the transpose does, so flattening it makes a copy."""

    def forward(self, x):
        grid = 2 * x.view(-1, 2, 3).transpose(1, 2)
        grid.flatten(1).add_(1)
        return self.net(grid.flatten(1))


class ValueFirst(Pooled):
    def forward(self, x):
        return self.net(x)[:, :1] @ torch.ones(1, 1), self.net(x)


@pytest.mark.parametrize(
    ("kind", "exporter", "message"),
    [
        (Sorted, "script", "torch.sort"),
        (Sorted, "pt2", "torch.sort"),
        (Sorted, "onnx 20", "ONNX operator TopK"),
        (Conditional, "script", "depend on the observation"),
        (Noisy, "script", "random numbers"),
        (Noisy, "onnx 20", "random numbers"),
        (Counting, "script", "keeps steps between steps"),
        (ChangesACopy, "script", "reshaped tensor in place"),
        (ValueFirst, "trace", "which of its outputs"),
    ],
)
def test_what_cannot_be_followed_is_refused(kind, exporter, message):
    with pytest.raises(InputError, match=message):
        loaded(exporter, seeded(kind))


class Differences(Pooled):
    def forward(self, x):
        return self.net((x - x.flip(1)) / 255)


class WideDifferences(Differences):
    def forward(self, x):
        return super().forward(x.long())


@pytest.mark.parametrize("exporter", ["trace", "onnx 20", "pt2"])
def test_bytes_that_would_wrap_round_are_refused_unless_they_are_widened(exporter):
    frames, wide = (255 * OBS.sigmoid()).byte(), seeded(WideDifferences)
    with pytest.raises(InputError, match="wrap round"):
        loaded(exporter, seeded(Differences), frames[:1])
    assert_close(loaded(exporter, wide, frames[:1])(frames), wide(frames))


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.order = nn.Embedding(2, 2), nn.RMSNorm(6), torch.tensor([4, 0])
        self.frames, self.last = nn.Conv1d(1, 2, 2), nn.Linear(48, 2)

    def forward(self, x):
        with torch.no_grad():
            grid = x.view(-1, 2, 3)
            parts = [
                self.table((x[:, 0] > 0).long()),
                x[:, self.order] * x.std(1, keepdim=True),
                self.norm(x).flip(1)[:, ::3],
                nn.functional.pad(x[:, :1], (1, 0)),
                torch.where(x > 0, x.sin(), x.abs().sqrt())[..., -2:],
                torch.linalg.cross(grid[:, 0], grid[:, 1]),
                torch.einsum("bij,bkj->bki", grid, grid.cos()).flatten(1),
                nn.functional.glu(x).repeat_interleave(2, 1),
                grid.movedim(1, 2).flatten(1).roll(1, 1)[:, :5],
                self.frames(x.reshape(-1, 1, 3)).reshape(-1, 8),
                x.tile([2]).cumsum(1),
            ]
        return self.last(torch.cat(parts, -1))


class Corners(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.allowed = nn.Linear(32, 2), torch.tensor([[False, False], [True, True]])

    def forward(self, x):
        grid = x.view(-1, 1, 2, 3)
        parts = [
            torch.div(x, 0.3, rounding_mode="trunc"),
            torch.linalg.vector_norm(x, -torch.inf, 1, keepdim=True),
            torch.linalg.vector_norm(x.relu(), 0, 1, keepdim=True),
            nn.functional.scaled_dot_product_attention(grid, grid, grid, self.allowed).flatten(1),
            # Each of these two changes a copy, and so not the last part.
            x.double().mul_(2).float(),
            nn.functional.pad(x, (0, 0)).add_(1),
            x,
        ]
        return self.last(torch.cat(parts, -1))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.last = nn.Linear(2, 4), nn.Linear(4, 2)
        self.block = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)

    def forward(self, x):
        return self.last(self.block(self.embed(x.view(-1, 3, 2))).mean(1))


@pytest.mark.parametrize("exporter", ["trace", "pt2"])
@pytest.mark.parametrize("kind", [Assorted, Corners, Transformer])
def test_rarer_operations(exporter, kind):
    module = seeded(kind)
    assert_close(loaded(exporter, module)(OBS), module(OBS))


@pytest.mark.filterwarnings("ignore")
def test_a_decomposed_program_with_a_free_batch():
    module, images = seeded(exports.Pixels), 255 * normal(4, 3, 8, 8).sigmoid()
    free = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(module, (images[:2],), dynamic_shapes=free)
    torch.export.save(program.run_decompositions(), "export.pt2")
    assert_close(load("export.pt2")(images), module(images))


class Adapting(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = mlp()
        self.register_buffer("state_mean", torch.ones(1, 6))

    def forward(self, x):
        self.state_mean.add_(0.01 * (x - self.state_mean))
        return self.actor(x - self.state_mean)


def test_a_running_statistic_of_states_starts_as_it_was_saved():
    module = seeded(Adapting)
    assert_close(loaded("script", module).step(OBS[:1], None).action, module(OBS[:1]))


def test_stacked_recurrent_layers_are_named_by_their_depth():
    module = seeded(exports.Lstm)
    state = module.start()
    policy = load(export("trace", module, OBS[:1], *state))
    cache = policy.step(OBS[:1], None, names_filter=["net.rnn", "net.rnn_l1"]).cache
    assert_close(torch.stack([cache["net.rnn"], cache["net.rnn_l1"]]), module(OBS[:1], *state)[1])


class TwoMemories(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = nn.GRU(6, 3), nn.GRU(6, 3)
        self.pi, self.vf = nn.Linear(3, 2), nn.Linear(3, 1)

    def forward(self, obs, a, b, starts):
        own, a = self.actor(obs[None], a * (1 - starts))
        other, b = self.critic(obs[None], b * (1 - starts))
        return self.pi(own[0]), self.vf(other[0]), a, b


def test_a_critic_with_its_own_memory_and_a_flag_for_new_episodes():
    module, (a, b), flag = seeded(TwoMemories), torch.zeros(2, 1, 1, 3), torch.zeros(1)
    names = {"input_names": ["obs", "a", "b", "episode_starts"]}
    policy, state = load(export("onnx 20", module, OBS[:1], a, b, flag, **names)), None
    for obs in OBS:
        action, value, a, b = module(obs[None], a, b, flag)
        step = policy.step(obs, state)
        state = step.state
        assert_close((step.action, step.value), (action[0], value[0, 0]))


def test_a_scripted_hook_is_not_skipped():
    def doubled(module, given: tuple[torch.Tensor], output: torch.Tensor):
        return 2 * output

    module = seeded(mlp)
    module.register_forward_hook(doubled)
    with pytest.raises(InputError, match="forward hook"):
        loaded("script", module)


def test_a_scripted_network_takes_the_image_size_that_it_is_given():
    module, images = seeded(exports.Pixels), normal(2, 3, 9, 8)
    with pytest.raises(InputError, match="3 × 8 × 8"):
        loaded("script", module)(images)
    assert_close(loaded("script", module, obs_shape="3,9,8")(images), module(images))
    with pytest.raises(InputError, match="records its own obs_shape"):
        loaded("trace", module, images[:1], obs_shape="3,9,8")


def test_a_graph_can_be_saved_with_its_sites():
    policy = loaded("script", seeded(exports.Buffered))
    save_policy(policy, "policy.safetensors")
    again, state = load("policy.safetensors"), policy.step(OBS, None).state
    assert list(again.sites) == list(policy.sites)
    assert_close(again.step(OBS, state).action, policy.step(OBS, state).action)


def test_a_group_norm_without_weights_can_be_saved():
    module = seeded(mlp, nn.GroupNorm(2, 8, affine=False))
    save_policy(loaded("trace", module), "policy.safetensors")
    assert_close(load("policy.safetensors")(OBS), module(OBS))


class Unity(nn.Module):
    """Two masked branches of actions, each given as a draw and as its most likely choice."""

    def __init__(self):
        super().__init__()
        self.trunk, self.branches = (
            nn.Linear(6, 8),
            nn.ModuleList([nn.Linear(8, 3), nn.Linear(8, 2)]),
        )

    def forward(self, obs, masks):
        hidden, odds = self.trunk(obs).tanh(), []
        for branch, allowed in zip(self.branches, (masks[:, :3], masks[:, 3:]), strict=True):
            odds.append((branch(hidden) * allowed - 1e8 * (1 - allowed)).softmax(-1))
        drawn = torch.cat([torch.multinomial(each, 1) for each in odds], 1)
        return drawn, torch.cat([each.argmax(1, keepdim=True) for each in odds], 1)


def test_masked_branches_of_actions():
    module, masks = seeded(Unity), torch.tensor([[0.0, 1, 1, 1, 0], [1, 0, 1, 1, 1]])
    names = {
        "input_names": ["obs_0", "action_masks"],
        "output_names": ["discrete_actions", "deterministic_discrete_actions"],
    }
    policy = load(export("onnx 11", module, OBS[:1], masks[:1], **names))
    assert policy.step(OBS[:2], None, mask=masks).action.equal(module(OBS[:2], masks)[1])
    assert policy(OBS).equal(module(OBS, torch.ones(5, 5))[1])
    assert policy.distribution is not None


def test_a_head_means_the_same_for_a_graph_as_for_a_state_dict():
    net, obs = seeded(lambda: mlp(nn.ReLU(), outputs=5)), 9 * OBS
    assert net(obs).abs().max() > 1
    # The bounds are the environment's, so outside one there are none.
    assert_close(loaded("script", net, head="clip")(obs), net(obs))
    assert_close(loaded("script", net, head="clip", action_bounds="env")(obs), net(obs))
    choices = torch.stack([group.argmax(1) for group in net(obs).split([3, 2], 1)], 1)
    assert_close(loaded("script", net, head="argmax:3,2")(obs), choices)
