"""A module that keeps its past action in its state keeps the one that was sent."""

import pytest
import torch
from torch import nn
from torch.nn.functional import one_hot

from hookedmesa import (
    ActionHead,
    Branch,
    Gaussian,
    HookedMesaPolicy,
    InputError,
    Intervened,
    Intervention,
    Live,
    Moment,
    rollout,
)
from tests.helpers import normal
from tests.networks import KINDS, Recurrent, batch_for, policy_of, walk

OBS, STATE = normal(5, 3), normal(5, 4, seed=1) / 4
SENT = normal(5, 2, seed=2).tanh() * 0.9
CHOICES = torch.tensor([0, 3, 1, 2, 3])


class Keeper(nn.Module):
    """`ending` turns the last layer's output and the state into (output, next state)."""

    def __init__(self, ending, outputs=2):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.last, self.cell = nn.Linear(7, outputs), nn.GRUCell(2, 4)
        self.squash, self.ending = nn.Tanh(), ending

    def forward(self, obs, state):
        return self.ending(self, self.last(torch.cat([obs, state], 1)), state)


def keeper(ending, head="identity", outputs=2, **options):
    first = lambda rows: torch.zeros(rows, 4)  # noqa: E731
    net = Keeper(ending, outputs)
    return HookedMesaPolicy(net, head=head, obs_shape=(3,), initial_state=first, **options)


def pushed(state, action):
    return torch.cat([state[:, 2:], action], 1)


def written(net, out, state):
    state[:, :2] += state[:, 2:]
    state[:, 2:] = out
    return out, state


def joined(net, out, state):
    left, right = out[:, :1].tanh(), out[:, 1:] * 2
    return torch.cat([left, right], 1), torch.cat([state[:, 2:], left, right], 1)


def read_back(net, out, state):
    state = pushed(state, out)
    return state[:, 2:], state


def scaled_late(net, out, state):
    unit = out.tanh()
    return 2 * unit, pushed(state, unit)


def through_numpy(net, out, state):
    return out, pushed(state, torch.tensor(out.detach().numpy() * 3))


CONTINUOUS = {
    "copy": (lambda n, o, s: (o, pushed(s, o.detach())), "identity", lambda n: pushed(STATE, SENT)),
    "summed": (
        lambda n, o, s: (o, s + o.repeat(1, 2)),
        "clip",
        lambda n: STATE + SENT.repeat(1, 2),
    ),
    "rnn": (lambda n, o, s: (o, n.cell(o, s)), "identity", lambda n: n.cell(SENT, STATE)),
    "head's tanh": (
        lambda n, o, s: (o, pushed(s, o.tanh())),
        "tanh",
        lambda n: pushed(STATE, SENT),
    ),
    "before a scale": (scaled_late, "identity", lambda n: pushed(STATE, SENT / 2)),
    "before a tanh": (
        lambda n, o, s: (n.squash(o), pushed(s, o)),
        "identity",
        lambda n: pushed(STATE, SENT.atanh()),
    ),
    "in place": (written, "identity", lambda n: torch.cat([STATE[:, :2] + STATE[:, 2:], SENT], 1)),
    "in pieces": (joined, "identity", lambda n: pushed(STATE, SENT)),
    "read back": (read_back, "identity", lambda n: pushed(STATE, SENT)),
    "numpy": (through_numpy, "identity", lambda n: pushed(STATE, 3 * SENT)),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("in_episodes", [False, True])
@pytest.mark.parametrize("form", CONTINUOUS)
def test_the_state_is_what_it_would_be_had_the_module_chosen_the_action(form, in_episodes, mode):
    ending, head, expected = CONTINUOUS[form]
    policy = keeper(ending, head).for_episodes() if in_episodes else keeper(ending, head)
    assert policy.remembers_action
    with mode():
        torch.testing.assert_close(policy.memory_after(SENT, OBS, STATE, {}), expected(policy.net))
        alone = policy.memory_after(SENT[:1], OBS[:1], STATE[:1], {})
        torch.testing.assert_close(alone, expected(policy.net)[:1])


def hot(logits):
    return one_hot(logits.argmax(1), logits.shape[1]).float()


def chosen_first(net, out, state):
    choice = out.argmax(1)
    return one_hot(choice, 4).float(), torch.eye(4)[choice]


@pytest.mark.parametrize(
    "ending",
    [
        lambda n, o, s: (o, hot(o)),
        lambda n, o, s: (o.softmax(1), hot(o)),
        lambda n, o, s: (torch.distributions.Categorical(logits=o), hot(o)),
        chosen_first,
    ],
)
def test_a_discrete_action_that_was_replaced_or_masked(ending):
    policy, expected = keeper(ending, ActionHead("argmax", masked=True), 4), one_hot(CHOICES, 4)
    assert policy.memory_after(CHOICES, OBS, STATE, {}).equal(expected.float())
    assert policy.step(OBS, STATE, mask=expected.bool()).state.equal(expected.float())


def test_each_group_of_a_multi_discrete_action():
    def ending(net, out, state):
        first, second = out.split(2, dim=1)
        return torch.cat([first, second], 1), torch.cat([hot(first), hot(second)], 1)

    policy, sent = keeper(ending, ActionHead("argmax", sizes=[2, 2]), 4), (SENT > 0).long()
    assert policy.memory_after(sent, OBS, STATE, {}).equal(one_hot(sent).flatten(1).float())


@pytest.mark.parametrize("site", ["net.last", "net.squash.input", "net.squash", "net", "action"])
def test_an_edit_anywhere_on_the_way_out_is_remembered_and_its_hook_runs_once(site):
    policy, calls = keeper(lambda n, o, s: (n.squash(o), pushed(s, o.tanh()))), []
    halved = lambda value, hook: calls.append(1) or torch.cat([value[:3] / 2, value[3:]])  # noqa: E731
    step = policy.step(OBS, STATE, fwd_hooks=[(site, halved)])
    torch.testing.assert_close(step.state, pushed(STATE, step.action))
    assert step.state[3:].equal(policy.step(OBS, STATE).state[3:]) and len(calls) == 1


def test_a_sample_is_remembered_and_an_edit_after_it_still_acts():
    policy = keeper(lambda n, o, s: (o, n.cell(o, s)), distribution=Gaussian([0.0]))
    noise = lambda width: (SENT + 1) / 2  # noqa: E731
    outcome = policy.run(OBS, {"net.cell": lambda value: 2 * value}, STATE, noise)
    assert not outcome.result.equal(outcome.centre)
    torch.testing.assert_close(outcome.memory, 2 * policy.net.cell(outcome.result, STATE))


def test_a_row_of_nans_does_not_stop_the_others():
    policy, obs = keeper(scaled_late), OBS.index_fill(0, torch.tensor(0), torch.nan)
    outcome = policy.run(obs, {"action": lambda action: action / 2}, STATE)
    torch.testing.assert_close(outcome.memory, pushed(STATE, outcome.result / 2), equal_nan=True)


def test_what_the_action_does_not_determine_is_refused():
    with pytest.raises(InputError, match="keeps its logits"):
        keeper(lambda n, o, s: (o, o.softmax(1)), "argmax", 4).memory_after(CHOICES, OBS, STATE, {})
    with pytest.raises(InputError, match="beyond the bounds"):
        keeper(CONTINUOUS["head's tanh"][0], "tanh").memory_after(5 * SENT, OBS, STATE, {})
    with pytest.raises(InputError, match="could not have given"):
        keeper(CONTINUOUS["before a tanh"][0]).memory_after(5 * SENT, OBS, STATE, {})


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_that_only_feeds_the_action_is_left_alone(kind):
    policy, obs = policy_of(kind), batch_for(kind)
    policy.step(obs, None)
    assert not policy.remembers_action


@pytest.mark.parametrize(
    "ending",
    [
        lambda n, o, s: (s[:, :2], pushed(s, o)),
        lambda n, o, s: (o + s[:, :2], pushed(s, o)),
        lambda n, o, s: ((h := n.cell(o, s))[:, :2], h),
    ],
)
def test_a_queue_or_a_term_of_the_action_is_not_the_action(ending):
    assert not keeper(ending).remembers_action


class Buffered(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.last = nn.Linear(5, 8), nn.Linear(8, 2)
        self.register_buffer("last_action", torch.zeros(1, 2))

    def forward(self, obs):
        action = self.last(self.hidden(torch.cat([obs, self.last_action], 1)).relu()).tanh()
        self.last_action[:] = action
        return action


class Passed(Buffered):
    def forward(self, obs, state):
        action = self.last(self.hidden(torch.cat([obs, state], 1)).relu()).tanh()
        return action, action.clone()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_from_a_file_and_live():
    torch.jit.script(Buffered()).save("buffered.pt")
    first = lambda rows: torch.zeros(rows, 2)  # noqa: E731
    live = HookedMesaPolicy(
        torch.jit.script(Passed()), head="identity", obs_shape=(3,), initial_state=first
    )
    for policy in (HookedMesaPolicy.from_pretrained("buffered.pt"), live):
        torch.testing.assert_close(policy.memory_after(SENT, OBS, STATE[:, :2], {}), SENT)


def integrates(net, out, state):
    total = state[:, :2] + out
    return 0.5 * total, total.repeat(1, 2)


@pytest.mark.parametrize(
    ("ending", "head"),
    [(integrates, "identity"), (lambda n, o, s: ((t := s[:, :2] + o), pushed(s, t)), "tanh")],
)
def test_an_integrator_is_never_overwritten_with_the_action(ending, head):
    policy = keeper(ending, head)
    assert policy.step(OBS, STATE).state.equal(policy.net(OBS, STATE)[1])
    for each in (policy, policy.for_episodes()):
        with pytest.raises(InputError, match="integrator"):
            each.memory_after(SENT, OBS, STATE, {})


def test_the_two_ways_to_say_what_an_integrator_is():
    own = keeper(lambda n, o, s: (0.5 * (s[:, :2] + o), (s[:, :2] + o).repeat(1, 2)))
    assert own.memory_after(SENT, OBS, STATE, {}).equal(own.net(OBS, STATE)[1])
    sent = keeper(lambda n, o, s: ((a := 0.5 * (s[:, :2] + o)), 2 * a.repeat(1, 2)))
    torch.testing.assert_close(sent.memory_after(SENT, OBS, STATE, {}), 2 * SENT.repeat(1, 2))
    squashed = keeper(lambda n, o, s: ((t := s[:, :2] + o), pushed(s, t.tanh())), "tanh")
    torch.testing.assert_close(squashed.memory_after(SENT, OBS, STATE, {}), pushed(STATE, SENT))


@pytest.mark.parametrize("cell", [nn.GRU, nn.LSTM])
def test_a_recurrent_layer_that_gives_the_action_keeps_its_own_state(cell):
    net = Recurrent(cell, 2, 2)
    net.head = nn.Identity()
    assert not HookedMesaPolicy(net, initial_state=net.initial_state).remembers_action


def test_a_critics_memory_moves_on_when_the_actor_is_told_of_another_action():
    critic = Keeper(lambda n, o, s: (o[:, :1], n.cell(o, s)))
    first = lambda rows: torch.zeros(rows, 4)  # noqa: E731
    policy = keeper(scaled_late, critic=Branch(critic, initial_state=first))
    told = policy.memory_after(SENT, OBS, STATE.repeat(1, 2), {})
    torch.testing.assert_close(told[:, 4:], critic(OBS, STATE)[1])


class Told(nn.Module):
    """A GRU that reads its last action, which is one-hot if it is discrete."""

    def __init__(self, discrete, seed):
        super().__init__()
        self.discrete, self.width = discrete, 3 if discrete else 2
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.cell, self.last = nn.GRUCell(4 + self.width, 32), nn.Linear(32, self.width)

    def forward(self, obs, state):
        hidden = self.cell(torch.cat([obs, 3 * state[1]], 1), state[0])
        out = 3 * self.last(hidden)
        return out, (hidden, hot(out) if self.discrete else out.tanh())

    def first(self, rows):
        return torch.zeros(rows, 32), torch.zeros(rows, self.width)

    def wrapped(self):
        options = {"head": "argmax"} if self.discrete else {"distribution": Gaussian([-1.0])}
        return HookedMesaPolicy(self, obs_shape=(4,), initial_state=self.first, **options)

    @torch.no_grad()
    def along(self, episodes):
        """Its memory before each step, and its choice there, had it been told each action."""
        state, memories, choices = self.first(len(episodes.seeds)), [], []
        for obs, sent in zip(
            episodes.observations.unbind(1), episodes.actions.unbind(1), strict=True
        ):
            memories.append(torch.cat(state, 1))
            out, (hidden, _) = self(obs.float(), state)
            choices.append(out.argmax(1) if self.discrete else out.tanh())
            state = hidden, one_hot(sent, 3).float() if self.discrete else sent.float()
        return (torch.stack(each, 1)[episodes.alive] for each in (memories, choices))


@pytest.mark.parametrize("sample", [False, True])
@pytest.mark.parametrize("discrete", [False, True])
def test_hand_overs_samples_and_branches_agree_with_a_plain_loop(discrete, sample):
    driver, donor = Told(discrete, 0), Told(discrete, 1)
    turns = Intervention(
        "action", donor=Live(donor.wrapped()), when=lambda step: step.obs[:, 0] > 0
    )
    agent = Intervened(driver.wrapped(), [turns], "both")
    world = {"env": walk("vector", discrete), "jobs": 1, "sample": sample, "names_filter": "memory"}
    whole = rollout(agent, range(9), **world)
    (memory, own), (_, donated) = driver.along(whole), donor.along(whole)
    torch.testing.assert_close(whole.cache["memory"][whole.alive], memory, atol=1e-4, rtol=0)
    if not sample:
        theirs, sent = whole.observations[whole.alive][:, 0] > 0, whole.actions[whole.alive]
        torch.testing.assert_close(sent[theirs], donated[theirs], atol=1e-4, rtol=0)
        torch.testing.assert_close(sent[~theirs], own[~theirs], atol=1e-4, rtol=0)

    # Alone, and from a moment, an episode is the same to the last digit.
    longest = int(whole.alive.sum(dim=1).argmax())
    steps = int(whole.alive[longest].sum())
    for start in (longest, whole.moment(longest, 3)):
        again = rollout(agent, [start], **world)
        assert again.cache["memory"][0, :steps].equal(whole.cache["memory"][longest, :steps])

    # Another agent that takes over at a moment has been told of every action before it.
    taken = rollout(donor.wrapped(), [whole.moment(longest, 3), 0], **world)
    memory, _ = donor.along(taken)
    torch.testing.assert_close(taken.cache["memory"][taken.alive], memory, atol=1e-4, rtol=0)


def test_a_hook_after_the_action_does_not_undo_what_a_branch_is_told():
    net = Keeper(lambda n, o, s: (o, n.cell(o, s)))
    net.last = nn.Linear(8, 2)
    first = lambda rows: torch.zeros(rows, 4)  # noqa: E731
    policy = HookedMesaPolicy(net, head="identity", obs_shape=(4,), initial_state=first)
    start, world = [Moment(0, SENT[:2])], {"env": walk("vector"), "names_filter": "memory"}
    plain = rollout(policy, start, **world)
    watched = rollout(policy, start, fwd_hooks=[("net.cell", lambda value, hook: None)], **world)
    assert watched.cache["memory"].equal(plain.cache["memory"])
