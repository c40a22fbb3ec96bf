"""Fitting a monitor, setting its threshold, and scoring it. No episode serves for two of those."""

from dataclasses import dataclass
from typing import NamedTuple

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
from hookedmesa.workers import one_thread

Scores = Float[np.ndarray, " row"]
# A warning counts if it comes this many steps ahead, or in short episodes a third of one ahead.
AHEAD, FEWEST_FAILURES = 10, 6
# How sure it is that false alarms are within their rate, where there are episodes enough for that.
CONFIDENCE = 0.9
WIDTH, UPDATES, BATCH, MOST_ROWS = 64, 700, 256, 60_000
# States that are unlike any sound one are made up by adding noise, of this many deviations.
STRANGE, STRANGE_WEIGHT = 1.0, 0.3
# A hidden layer takes a pass of the policy, so it must do this much better than the observation.
WORTH_A_LAYER = 0.03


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


def fewest_sound(false_alarms: float) -> int:
    """The episodes that it takes to set a threshold for that rate."""
    return int(np.ceil(1 / false_alarms)) - 1


class _Judge:
    """Deals the episodes out, and scores any series of risks."""

    def __init__(self, history: History, false_alarms: float) -> None:
        self.history, self._rate = history, false_alarms
        failed, sound = np.flatnonzero(history.failed), np.flatnonzero(history.sound_lengths > 0)
        self.ahead = min(AHEAD, history.shadow)
        turn = np.arange(len(failed)) % 6
        self.fitted, self.choosing, self.tested = failed[turn % 2 == 0], failed[turn == 3], failed[np.isin(turn, (1, 5))]
        if history.has_sound:
            # The threshold has the first claim on them.
            setting = min(max(4 * fewest_sound(false_alarms), 2 * len(sound) // 5), 2 * len(sound) // 3)
            testing = max(len(sound) - setting, 0) // (2 if len(sound) > 90 else 1)
            order = np.random.default_rng(0).permutation(sound)
            self.setting, self.quiet, self.calm = np.split(order, [setting, setting + testing])
        else:
            self.quiet, self.calm = np.intersect1d(sound, self.tested), np.intersect1d(sound, self.fitted)
            self.setting = np.setdiff1d(sound, [*self.quiet, *self.calm])

    def _peaks(self, scores: Scores, episodes: Places) -> Float[np.ndarray, " _episode"]:
        spans = zip(self.history.firsts[episodes], self.history.sound_lengths[episodes], strict=True)
        return np.array([scores[first : first + length].max() for first, length in spans])

    def threshold(self, scores: Scores) -> float:
        """Just above the k-th highest peak, which a further episode passes with a Beta chance."""
        peaks = np.sort(self._peaks(scores, self.setting))[::-1]
        ranks = np.arange(1, len(peaks) + 1)
        allowed = special.betainc(ranks, len(peaks) + 1 - ranks, self._rate) >= CONFIDENCE
        peak = float(peaks[max(1, allowed.sum()) - 1])
        return peak + 1e-4 * (abs(peak) + scores.std())

    def leads(self, scores: Scores, episodes: Places) -> Int[np.ndarray, " _episode"]:
        raised = np.where(scores > self.threshold(scores), self.history.steps_left, 0)
        return np.asarray(np.maximum.reduceat(raised, self.history.firsts)[episodes])

    def merit(self, scores: Scores, episodes: Places) -> float:
        leads = self.leads(scores, episodes)
        return float((leads >= self.ahead).mean() + 0.2 * np.minimum(leads / self.history.shadow, 1).mean())

    def record(self, reads: str, scores: Scores) -> Record:
        leads = self.leads(scores, self.tested)
        warned, falsely = leads >= self.ahead, self._peaks(scores, self.quiet) > self.threshold(scores)
        lead = float(np.median(leads[warned])) if warned.any() else None
        return Record(reads, warned.mean(), lead, falsely.mean(), len(leads), len(falsely), leads)

    def examples(self) -> tuple[Int[np.ndarray, " _risky"], Int[np.ndarray, " _safe"]]:
        """The rows to learn from."""
        history, left = self.history, self.history.steps_left
        is_fitted = np.isin(history.owners, self.fitted)
        near = max(self.ahead + 1, min(3 * self.ahead, history.shadow))
        # An episode that runs out of time has been in trouble for longer.
        near = np.where(history.endings.timed_out, history.lengths // 2, near)[history.owners]
        number = history.lengths[history.owners] - left
        safe = np.isin(history.owners, self.calm) & (number < history.sound_lengths[history.owners])
        if len(self.calm) < 2 * FEWEST_FAILURES:
            safe |= is_fitted & (left > history.shadow)
        return np.flatnonzero(is_fitted & (left <= near)), np.flatnonzero(safe & ~(is_fitted & (left <= near)))


@torch.enable_grad()
def _fitted(risky: Float[Tensor, "_risky feature"], safe: Float[Tensor, "_safe feature"]) -> nn.Sequential:
    """It takes the features as they are: their scale is folded into the first layer."""
    both = torch.cat([risky, safe[:: max(1, len(safe) // len(risky))]])
    centre, spread = safe.mean(dim=0), (safe.std(dim=0) + both.std(dim=0)) / 2
    spread = spread.where(spread > 1e-6 * centre.abs().clamp(min=1), torch.inf)
    risky, safe = (risky - centre) / spread, (safe - centre) / spread
    net, hard = risk_network([len(centre), WIDTH, WIDTH]), torch.arange(len(safe))
    optimizer = torch.optim.AdamW(net.parameters(), 5e-3, weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, UPDATES)
    labels = torch.tensor([1.0, 0, 0, 1]).repeat_interleave(BATCH // 2)
    weights = torch.tensor([1.0, 1, 1, STRANGE_WEIGHT]).repeat_interleave(BATCH // 2)
    for update in range(1, UPDATES + 1):
        drawn = [own[torch.randint(len(own), (BATCH // 2,))] for own in (risky, safe, hard)]
        strange = drawn[1] + STRANGE * torch.randn_like(drawn[1])
        rows = torch.cat([*drawn[:2], safe[drawn[2]], strange])
        logits = net(rows + 0.05 * torch.randn_like(rows))[:, 0]
        torch.autograd.backward(nn.functional.binary_cross_entropy_with_logits(logits, labels, weights))
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        # One state raises a false alarm for its whole episode, so the worst ones matter most.
        if update % 100 == 0:
            hard = net(safe).detach()[:, 0].topk(max(1, len(safe) // 10)).indices
    first = net.double().requires_grad_(False)[0]
    first.weight /= spread
    first.bias -= first.weight @ centre.double()
    return net


def _logits(net: nn.Sequential, features: Float[Tensor, "row feature"]) -> Scores:
    return torch.cat([net(part.double())[:, 0] for part in features.split(8192)]).numpy()


def _readings(history: History) -> dict[str | None, Float[Tensor, "row _feature"]]:
    """What a monitor may read: the observation under None, and a layer under its name."""
    channels = torch.from_numpy(history.table[:, : history.signals.step_column])
    layers = {name: own.nan_to_num() for name, own in history.sites.items() if name != VALUE}
    return {**({None: channels} if channels.shape[1] else {}), **layers}


def _best_channel(judge: _Judge) -> Record | None:
    history, known = judge.history, np.concatenate([judge.fitted, judge.choosing])
    columns = np.flatnonzero(np.ptp(history.table[:, : history.signals.step_column], axis=0))
    sides = [(int(column), sign) for column in columns for sign in (1, -1)]
    if not sides:
        return None
    column, sign = max(sides, key=lambda own: judge.merit(own[1] * history.table[:, own[0]], known))
    scores, name = sign * history.table[:, column], spoken(history.signals.labels[column])
    level = sign * judge.threshold(scores)
    return judge.record(f"{name} {'above' if sign > 0 else 'below'} {level:.3g}", scores)


def warnings_for(history: History, false_alarms: float) -> Warnings | str:
    """Or the reason why there can be no monitor."""
    if history.failed.sum() < FEWEST_FAILURES:
        return f"it takes {FEWEST_FAILURES} failures to fit and test one"
    judge, readings = _Judge(history, false_alarms), _readings(history)
    risky, safe = judge.examples()
    if not readings:
        return "the observation is an image, and this agent has no one network to read it"
    if len(judge.setting) < fewest_sound(false_alarms) or not len(judge.quiet) or len(safe) < 2:
        return "too few episodes are sound for long enough to set its rate of false alarms"
    safe, found = np.random.default_rng(0).permutation(safe)[:MOST_ROWS], []
    for site, features in readings.items():
        with torch.random.fork_rng(devices=[]), one_thread():
            torch.manual_seed(0)
            net = _fitted(features[risky], features[safe])
        scores = _logits(net, features)
        merit = judge.merit(scores, judge.choosing) - (WORTH_A_LAYER if site else 0)
        found.append((merit, site, net, scores))
    _, site, net, scores = max(found, key=lambda each: each[0])
    net[-1].bias -= judge.threshold(scores)
    obs, agent = history.endings.first.obs, history.agent
    parts = (obs if isinstance(obs, dict) else {"": obs}).items()
    shapes = {key: tuple(part.shape[1:]) for key, part in parts if not is_image(part)}
    reader = agent if site and isinstance(agent, HookedMesaPolicy) else None
    value = history.sites.get(VALUE)
    return Warnings(
        Monitor(net, shapes, reader, site),
        judge.record(site or "the observation", scores),
        None if value is None else judge.record("the critic's value", -value[:, 0].numpy()),
        _best_channel(judge),
        judge.ahead,
        history.has_sound,
    )
