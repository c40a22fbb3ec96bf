"""Fitting a monitor, setting its threshold, and scoring it on episodes that served for neither.

The monitor is the mean of a few small networks. Each leaves out one fold of the episodes, and the
threshold is set on the risks that each gives to the fold that it never saw.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy import special
from torch import Tensor, nn

from hookedmesa.analyses.failures.history import History, Places
from hookedmesa.analyses.failures.monitor import Monitor, risk_network
from hookedmesa.envs.channels import spoken
from hookedmesa.envs.observed import is_image
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import VALUE
from hookedmesa.stats.descent import Descent, falling
from hookedmesa.workers import one_thread

Scores = Float[np.ndarray, " row"]
Features = Float[Tensor, "row feature"]
# A warning counts if it comes this many steps ahead, or in short episodes a third of one ahead.
AHEAD, FEWEST_FAILURES = 10, 6
FOLDS, TESTED = 3, 3
# How sure it is that false alarms are within their rate, where there are episodes enough for that.
CONFIDENCE = 0.8
WIDTH, UPDATES, DRAWN, MOST_SAFE_ROWS = 64, 700, 96, 60_000
# It learns from the riskiest of some steps of each failure, up to REACH times as far ahead as a
# warning must come, and from the riskiest share of the sound states.
REACH, RISKIEST_STEPS, RISKIEST_SHARE, RANKED_EVERY = 12, 12, 0.15, 100
# States that are unlike any sound one are made up, by adding a deviation of noise.
STRANGE_WEIGHT, BLUR = 0.1, 0.03
# A hidden layer takes a pass of the policy, so it must do this much better than the observation.
# One channel is the best of many on the same episodes, and so must do far better.
WORTH_A_LAYER, WORTH_A_CHANNEL = 0.03, 0.15


class Record(NamedTuple):
    """How an alarm did on fresh episodes.

    Attributes:
        recall: The share of the `failures` that it warned of in time.
        lead: By how many steps, typically.
        false_alarms: The share of the `sound` ones in which it was ever raised.
        leads: For each failure, by how many steps, or 0.
    """

    reads: str
    recall: float
    lead: float | None
    false_alarms: float
    failures: int
    sound: int
    leads: Int[np.ndarray, " _failure"]

    def to_json(self) -> dict[str, object]:
        return {name: value for name, value in self._asdict().items() if name != "leads"}


@dataclass(frozen=True)
class Warnings:
    """A monitor, with its `record` beside those of the critic and of the best single channel.

    Attributes:
        ahead: By how many steps a warning must come to count.
        on_sound: Whether whole sound episodes set the threshold, and not failures' beginnings.
    """

    monitor: Monitor
    record: Record
    critic: Record | None
    channel: Record | None
    ahead: int
    on_sound: bool


class _Judge:
    """Deals the episodes into `folds`, of which the last is `TESTED`, and scores any risks."""

    def __init__(self, history: History, false_alarms: float) -> None:
        self.history, self._rate = history, false_alarms
        self.ahead, self.folds = min(AHEAD, history.shadow), np.zeros(len(history.failed), int)
        for kind in (history.failed, ~history.failed):
            self.folds[kind] = np.arange(kind.sum())[::-1] % (FOLDS + 1)
        known, sound = self.folds != TESTED, history.sound_lengths > 0
        self.known, self.tested = (np.flatnonzero(history.failed & own) for own in (known, ~known))
        self.setting, self.quiet = (np.flatnonzero(sound & own) for own in (known, ~known))
        numbers = np.arange(len(history.owners)) - history.firsts[history.owners]
        self._steps_left = history.lengths[history.owners] - numbers
        self.is_sound = numbers < history.sound_lengths[history.owners]

    def _peaks(self, scores: Scores, episodes: Places) -> Float[np.ndarray, " _episode"]:
        sound = np.where(self.is_sound, scores, -np.inf)
        return np.asarray(np.maximum.reduceat(sound, self.history.firsts)[episodes])

    def threshold(self, scores: Scores) -> float:
        """Just above the k-th highest peak, which a further episode passes with a Beta chance."""
        peaks = np.sort(self._peaks(scores, self.setting))[::-1]
        ranks = np.arange(1, len(peaks) + 1)
        allowed = special.betainc(ranks, len(peaks) + 1 - ranks, self._rate) >= CONFIDENCE
        peak = peaks[max(1, allowed.sum()) - 1]
        return float(peak + 1e-4 * (abs(peak) + scores.std()))

    def _leads(self, scores: Scores, episodes: Places) -> Int[np.ndarray, " _episode"]:
        raised = np.where(scores > self.threshold(scores), self._steps_left, 0)
        return np.asarray(np.maximum.reduceat(raised, self.history.firsts)[episodes])

    def merit(self, scores: Scores) -> float:
        """From 0 to 1, mostly for the failures that it warns of, and a little for how early."""
        leads = self._leads(scores, self.known)
        earliness = np.minimum(leads / self.history.shadow, 1).mean()
        return float(0.95 * (leads >= self.ahead).mean() + 0.05 * earliness)

    def record(self, reads: str, scores: Scores) -> Record:
        leads = self._leads(scores, self.tested)
        warned = leads >= self.ahead
        falsely = self._peaks(scores, self.quiet) > self.threshold(scores)
        lead = float(np.median(leads[warned])) if warned.any() else None
        return Record(reads, warned.mean(), lead, falsely.mean(), len(leads), len(falsely), leads)

    def risky_rows(self, fold: int) -> Int[Tensor, "failure step"]:
        """For each failure outside the fold, steps at which a warning would be in time."""
        history, episodes = self.history, self.known[self.folds[self.known] != fold]
        lengths = history.lengths[episodes]
        # An episode that runs out of time has been in trouble for longer.
        earliest = np.where(history.endings.timed_out[episodes], lengths // 2, REACH * self.ahead)
        if not history.has_sound:
            earliest = np.minimum(earliest, history.shadow)
        back = np.linspace(self.ahead, np.maximum(earliest, self.ahead), 3 * AHEAD).T.astype(int)
        ends = (history.firsts[episodes] + lengths)[:, None]
        return torch.from_numpy(ends - np.minimum(back, lengths[:, None]))

    def safe_rows(self, fold: int) -> Int[Tensor, " _safe"]:
        own = self.is_sound & ~np.isin(self.folds, (fold, TESTED))[self.history.owners]
        rows = np.random.default_rng(0).permutation(np.flatnonzero(own))
        return torch.from_numpy(rows[:MOST_SAFE_ROWS])


class _Ensemble(nn.Module):
    """A network for each fold, all run in one call, on standardised features."""

    def __init__(self, features: int) -> None:
        super().__init__()
        nets = [risk_network([features, WIDTH, WIDTH])[::2] for _ in range(FOLDS)]
        layers: list[Any] = list(zip(*nets, strict=True))
        self.weights = nn.ParameterList(torch.stack([e.weight.T for e in own]) for own in layers)
        self.biases = nn.ParameterList(torch.stack([e.bias[None] for e in own]) for own in layers)

    def forward(self, rows: Float[Tensor, "fold row feature"]) -> Float[Tensor, "fold row"]:
        for place, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            rows = torch.baddbmm(bias, rows.relu() if place else rows, weight)
        return rows[..., 0]

    @torch.no_grad()
    def logits(self, features: Features) -> Float[Tensor, "fold row"]:
        return torch.cat([self(part.expand(FOLDS, -1, -1)) for part in features.split(4096)], dim=1)

    @torch.no_grad()
    def as_one(
        self, centre: Float[Tensor, " feature"], spread: Float[Tensor, " feature"], level: float
    ) -> nn.Sequential:
        """Their mean less `level`, from the features as they are."""
        first, second, last = (each.double().mT for each in self.weights)
        first = first.flatten(0, 1) / spread
        weights = first, torch.block_diag(*second), last.reshape(1, -1) / FOLDS
        biases = [each.double().flatten() for each in self.biases]
        biases = [biases[0] - first @ centre.double(), biases[1], biases[2].mean()[None] - level]
        net = risk_network([len(centre), FOLDS * WIDTH, FOLDS * WIDTH])
        for layer, weight, bias in zip(list(net)[::2], weights, biases, strict=True):
            layer.weight, layer.bias = nn.Parameter(weight), nn.Parameter(bias)
        return net


@torch.enable_grad()
def _fitted(features: Features, judge: _Judge) -> _Ensemble:
    """One state raises a false alarm for a whole episode, and one is enough for a warning. So the
    riskiest states of each kind are what it trains on."""
    risky, safe = ([rows(n) for n in range(FOLDS)] for rows in (judge.risky_rows, judge.safe_rows))
    pools = [[bags.flatten(), own, own] for bags, own in zip(risky, safe, strict=True)]
    known = torch.cat([each for own in pools for each in own[:2]]).unique()
    net, scores = _Ensemble(features.shape[1]), torch.zeros(FOLDS, len(features))
    descent = Descent(net.parameters(), falling(1e-2, 0.05, UPDATES), decay=0.3)
    kinds = torch.tensor([[1, 0, 0, 1], [1, 1, 1, STRANGE_WEIGHT]]).repeat_interleave(DRAWN, dim=1)
    labels, weights = kinds[:, None].expand(-1, FOLDS, -1)
    noise = torch.randn(16 * DRAWN, features.shape[1])
    sizes = torch.tensor([BLUR, BLUR, BLUR, 1]).repeat_interleave(DRAWN)[:, None]
    for _ in range(UPDATES // RANKED_EVERY):
        draws = [
            [pool[torch.randint(len(pool), (RANKED_EVERY, DRAWN))] for pool in (*own, own[1])]
            for own in pools
        ]
        for rows in torch.stack([torch.cat(own, dim=1) for own in draws], dim=1):
            blurred = features[rows] + sizes * noise[torch.randint(len(noise), (4 * DRAWN,))]
            loss = nn.functional.binary_cross_entropy_with_logits(net(blurred), labels, weights)
            descent.step(loss)
        scores[:, known] = net.logits(features[known])
        for own, bags, rows, pool in zip(scores, risky, safe, pools, strict=True):
            pool[0] = bags.gather(1, own[bags].topk(RISKIEST_STEPS, dim=1).indices).flatten()
            pool[2] = rows[own[rows].topk(int(1 + RISKIEST_SHARE * len(rows))).indices]
    return net


def _monitoring(features: Features, judge: _Judge) -> tuple[nn.Sequential, Scores]:
    """The network, and each step's logit by those of its parts that never saw that episode."""
    sound = features[judge.safe_rows(TESTED)]
    risky = features[judge.risky_rows(TESTED).flatten()]
    centre = sound.mean(dim=0)
    spread = (sound.std(dim=0) + torch.cat([risky, sound[: len(risky)]]).std(dim=0)) / 2
    spread = spread.where(spread > 1e-6 * centre.abs(), torch.inf)
    features = (features - centre).div_(spread)
    with torch.random.fork_rng(devices=[]), one_thread():
        torch.manual_seed(0)
        net = _fitted(features, judge)
        logits, folds = net.logits(features).numpy(), judge.folds[judge.history.owners]
        scores = np.choose(folds, [*logits, logits.mean(axis=0)])
        return net.as_one(centre, spread, judge.threshold(scores)), scores


class _Alarm(NamedTuple):
    """`site` is "" for the observation."""

    reads: str
    site: str
    net: nn.Sequential
    scores: Scores


@torch.no_grad()
def _best_channel(judge: _Judge) -> _Alarm | None:
    history, count = judge.history, judge.history.signals.step_column
    columns = np.flatnonzero(np.ptp(history.table[:, :count], axis=0))
    sides = [(int(column), sign) for column in columns for sign in (1, -1)]
    if not sides:
        return None
    column, sign = max(sides, key=lambda own: judge.merit(own[1] * history.table[:, own[0]]))
    scores, name = sign * history.table[:, column], spoken(history.signals.labels[column])
    level, layer = judge.threshold(scores), nn.utils.skip_init(nn.Linear, count, 1).double()
    layer.weight.zero_()[0, column] = sign / float(scores.std())
    layer.bias.fill_(-level / float(scores.std()))
    reads = f"{name} {'above' if sign > 0 else 'below'} {sign * level:.3g}"
    return _Alarm(reads, "", nn.Sequential(layer), scores)


def warnings_for(
    history: History, false_alarms: float, reads_layers: bool = True
) -> Warnings | str:
    """Or the reason why there can be no monitor."""
    if history.failed.sum() < FEWEST_FAILURES:
        return f"it takes {FEWEST_FAILURES} failures to fit and test one"
    judge, channels = _Judge(history, false_alarms), history.signals.step_column
    if len(judge.setting) < max(1 / false_alarms - 1, 2 * FOLDS) or not len(judge.quiet):
        return "too few episodes are sound for long enough to set its rate of false alarms"
    # A monitor sees no rewards, so it could not keep such a policy's memory.
    reads_layers = reads_layers and not getattr(history.agent, "is_told", False)
    readings = {"": torch.from_numpy(history.table[:, :channels])} if channels else {}
    readings |= {name: own for name, own in history.sites.items() if reads_layers and name != VALUE}
    best, chosen = -np.inf, None
    for site, features in readings.items():
        handicap = WORTH_A_LAYER if site else 0
        if best < 1 - handicap:
            net, scores = _monitoring(features, judge)
            if (merit := judge.merit(scores) - handicap) > best:
                best, chosen = merit, _Alarm(site or "the observation", site, net, scores)
    channel = _best_channel(judge)
    if channel and judge.merit(channel.scores) - WORTH_A_CHANNEL > best:
        chosen = channel
    if chosen is None:
        return "the observation is an image, and this agent has no one network to read it"
    (reads, site, net, scores), obs, agent = chosen, history.endings.first.obs, history.agent
    parts = (obs if isinstance(obs, dict) else {"": obs}).items()
    shapes = {key: tuple(part.shape[1:]) for key, part in parts if not is_image(part)}
    reader = agent if site and isinstance(agent, HookedMesaPolicy) else None
    value = history.sites.get(VALUE)
    return Warnings(
        Monitor(net, shapes, reader, site or None),
        judge.record(reads, scores),
        None if value is None else judge.record("the critic's value", -value[:, 0].numpy()),
        judge.record(channel.reads, channel.scores) if channel else None,
        judge.ahead,
        history.has_sound,
    )
