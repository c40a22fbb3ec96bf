"""What counts as a failure: the user's word, or what is known of the task, or the scores."""

import operator
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
from jaxtyping import Bool, Float, Int, Real
from scipy import special

from hookedmesa import user_code
from hookedmesa.envs.batched import BatchedEnvironment
from hookedmesa.envs.gym_adapter import GymEnvironment
from hookedmesa.envs.gym_batch import Trajectory, info_entry, parse_info_readouts
from hookedmesa.envs.protocol import Environment
from hookedmesa.envs.recorded import RecordedObservations
from hookedmesa.episodes.endings import Endings
from hookedmesa.episodes.trial import Trial
from hookedmesa.errors import InputError, option, unknown_name
from hookedmesa.reports.document import amounts, listing
from hookedmesa.stats.bootstrap import ROUNDING

# `return < 100`, `crashed`, `not is_success`, `module:callable`, or a function of one episode.
FailureSource = str | Callable[[Trajectory], object] | None
Failed = Bool[np.ndarray, " episode"]

FAILED, SUCCESS = "failed", ("is_success", "success")
_WITH_INFO = GymEnvironment | BatchedEnvironment
_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "==": operator.eq, "!=": operator.ne}
_COMPARISONS |= {"<": operator.lt, ">": operator.gt}
# A last reward is a penalty or a bonus from this many times the size of an ordinary one.
STANDS_OUT = 5
# A way of ending is clearly worse if its episodes lose this share of their pairings with another's.
CLEARLY_WORSE, CHANCE = 0.8, 0.02
_WAYS = ("at the time limit", "early, with a penalty", "early, with a bonus", "early")
_LATE, _PENALTY, _BONUS, _EARLY = range(4)


@dataclass(frozen=True)
class Criterion:
    """
    Attributes:
        verb: What a failing policy does, such as `falls`.
        meaning: Which episodes count, and why, in a sentence.
        test: Whether each episode failed.
        at_once: Whether a failure ends its episode, so that one which goes on has not failed.
        longest: Where any early end fails, the steps of the longest episode that showed that.
    """

    verb: str
    meaning: str
    source: Literal["user", "task", "scores"]
    test: Callable[[Endings], Failed]
    at_once: bool = False
    longest: int | None = None

    def horizon_in(self, steps: Real[np.ndarray, " episode"]) -> int | None:
        """The step at which the task itself ends episodes, which only a better policy may show."""
        return _horizon(steps) if self.longest and steps.max() >= self.longest else None

    def revised(self, endings: Endings) -> "Criterion":
        """For a later policy's episodes, which do not fail by reaching that horizon."""
        if horizon := self.horizon_in(endings.steps):
            return replace(self, test=partial(_ends_so, [_EARLY], horizon), longest=horizon)
        return self

    def failed(self, endings: Endings) -> Failed:
        return np.asarray(self.test(endings), bool)

    def to_json(self) -> dict[str, object]:
        return {"source": self.source, "meaning": self.meaning}


def _number(endings: Endings, name: str) -> Float[np.ndarray, " episode"]:
    """A readout, or else an entry of the last `info`, which is NaN where it is missing."""
    if name in endings.readouts:
        return endings.readouts[name]
    found = [info_entry(info, name) for info in endings.last.infos or ()]
    return np.array([np.nan if each is None else float(np.mean(each)) for each in found])


def _compared(name: str, comparison: str, level: float, endings: Endings) -> Failed:
    values = _number(endings, name)
    if np.isnan(values).all() and name not in endings.readouts:
        raise unknown_name("readout or last entry of info", name, endings.readouts)
    return np.asarray(_COMPARISONS[comparison](np.nan_to_num(values), level))


def _verdict_of(function: Callable[[Trajectory], object], episode: Trajectory) -> float:
    said = function(episode)
    if not isinstance(said, bool | np.bool_) and not (np.isscalar(said) and said in (0, 1)):
        raise InputError(f"A failure's function must give true or false, and gave {said!r:.60}.")
    return float(bool(said))


def _parsed(text: str, trial: Trial) -> tuple[str, str, float]:
    """A name, a comparison and a number."""
    if test := re.fullmatch(r"(?!not\s)([^<>=!]+?)\s*([<>]=?|[=!]=)\s*(\S+)", text):
        with suppress(ValueError):
            if np.isfinite(level := float(test[3])):
                return test[1], test[2], level
    if not (entry := re.fullmatch(r"(not\s+)?([^<>=!]+)", text)):
        raise InputError(
            f"{option('failure').rstrip('=')} takes a test such as 'return<100', an entry of info "
            f"such as crashed or 'not is_success', or module:callable. It was given {text!r}."
        )
    name = entry[2]
    if entry[1] or name in SUCCESS:
        return name, "==", 0.0
    if name in ("return", "steps"):
        raise InputError(f"Say which {name} is a failure, such as '{name}<100'.")
    # An entry that is given only when it holds has no last value in other episodes.
    is_entry = isinstance(trial.env, _WITH_INFO) and name not in trial.env.judged
    return f"{name}:sum" if is_entry and ":" not in name else name, "!=", 0.0


def users_criterion(trial: Trial, failure: FailureSource) -> tuple[Trial, Criterion | None]:
    """The trial gains any readout that it takes."""
    env = trial.env
    if failure is None:
        return trial, None
    if isinstance(env, RecordedObservations):
        raise InputError(f"A recording shows no failures. Pass {option('env', 'ID')}.")
    is_summary = isinstance(failure, str) and re.search(r":(last|sum|mean|min|max)$", failure)
    if callable(failure) or (user_code.is_reference(str(failure)) and not is_summary):
        function = failure if callable(failure) else user_code.resolve(failure)
        if not isinstance(env, GymEnvironment):
            raise InputError("A function of the episode needs Gymnasium. Name a readout instead.")
        env = env.also_reading({FAILED: partial(_verdict_of, function)}, {})
        meaning = f"A failure is whatever {getattr(function, '__name__', 'your function')} says."
        name, comparison, level = FAILED, "!=", 0.0
    elif isinstance(failure, str):
        name, comparison, level = _parsed(failure.strip(), trial)
        said = f"{name if name in failure else failure.strip()} {comparison} {level:g}"
        meaning = f"A failure is an episode with {said}, as you asked."
        if isinstance(env, _WITH_INFO) and name not in env.judged:
            entries = parse_info_readouts([name])
            env, [name] = env.also_reading({}, entries), entries
    else:
        raise InputError(f"A failure is a test in words, or a function, not {failure!r:.60}.")
    test = partial(_compared, name, comparison, level)
    return replace(trial, env=env), Criterion("fails", meaning, "user", test)


def _horizon(steps: Real[np.ndarray, " episode"]) -> int | None:
    longest, nearly = ((steps == steps.max() - less).sum() for less in (0, 1))
    return int(steps.max()) if longest >= max(3, 5 * nearly) else None


def _usual_rewards(endings: Endings) -> Float[np.ndarray, " episode"]:
    """The mean of each episode's steps before its last."""
    before = endings.readouts["return"] - endings.rewards
    return np.asarray(before / np.maximum(endings.steps - 1, 1))


def _ways(horizon: int | None, endings: Endings) -> Int[np.ndarray, " episode"]:
    """Places in `_WAYS`. A task may end its own episodes at a `horizon`, and not say so."""
    stands_out = np.abs(endings.rewards) > STANDS_OUT * np.abs(_usual_rewards(endings)) + 1e-9
    early = np.where(stands_out, np.where(endings.rewards < 0, _PENALTY, _BONUS), _EARLY)
    return np.where(endings.timed_out | ((endings.steps == horizon) & ~stands_out), _LATE, early)


def _ends_so(ways: Sequence[int], horizon: int | None, endings: Endings) -> Failed:
    return np.isin(_ways(horizon, endings), ways)


def _is_penalised(endings: Endings) -> Failed:
    """For a penalty of 100, which no longer stands out once rewards are clipped or steps joined."""
    is_costly = ~endings.timed_out & (endings.rewards <= -1)
    return np.asarray(is_costly | _ends_so([_PENALTY], None, endings))


def _is_unpaid(endings: Endings) -> Failed:
    """A bonus for each step pays on the last one too."""
    ordinary = _usual_rewards(endings).clip(min=0) * (1 + ROUNDING)
    return np.asarray(endings.timed_out | (endings.rewards <= ordinary))


_ends_early = partial(_ends_so, [_PENALTY, _BONUS, _EARLY], None)
_is_late = partial(_ends_so, [_LATE], None)
_UPRIGHT = "HopperEnv Walker2dEnv HumanoidEnv InvertedPendulumEnv InvertedDoublePendulumEnv"
_WALKERS = ("HopperEnv", "Walker2dEnv", "HumanoidEnv", "AntEnv")
_RACES = "MountainCarEnv Continuous_MountainCarEnv AcrobotEnv TaxiEnv CliffWalkingEnv"
_KNOWN: dict[str, tuple[str, str, Callable[[Endings], Failed]]] = {
    **dict.fromkeys(_UPRIGHT.split(), ("falls", "a fall, which ends the episode", _ends_early)),
    **dict.fromkeys(_RACES.split(), ("runs out of time", "reaching the time limit", _is_late)),
    **dict.fromkeys(("MiniGrid", "FrozenLakeEnv"), ("fails", "missing the goal", _is_unpaid)),
    "AntEnv": ("fails", "a torso too low or too high, which ends the episode", _ends_early),
    "CartPoleEnv": ("fails", "dropping the pole or leaving the track", _ends_early),
    "LunarLander": ("crashes", "a crash, or flying out of view", _is_penalised),
    "BipedalWalker": ("falls", "a fall, which ends the episode", _is_penalised),
}


def _is_clearly_below(own: np.ndarray, others: np.ndarray) -> bool:
    """By the Mann-Whitney test."""
    ordered = np.sort(others)
    above = len(others) - (ordered.searchsorted(own) + ordered.searchsorted(own, "right")) / 2
    share, n, m = above.mean() / len(others), len(own), len(others)
    error = np.sqrt((n + m + 1) / (12 * n * m))
    is_apart = share == 1 and special.comb(n + m, n) * CHANCE > 1
    is_clear = special.ndtr((0.5 - share) / error) < CHANCE
    return bool(is_apart or (share >= CLEARLY_WORSE and is_clear))


def _pays_at_the_end(endings: Endings) -> bool:
    """A task may hand out its whole cost on the last step, however well it went."""
    last, ordinary = endings.rewards, np.abs(_usual_rewards(endings)).mean()
    is_graded = len(np.unique(last)) > max(2, len(last) / 8) and last.std() > STANDS_OUT * ordinary
    return bool(np.ptp(endings.steps) == 0 < np.ptp(last) or (is_graded and last.max() < 0))


def _by_scores(endings: Endings, trial: Trial) -> Criterion | None:
    readout = trial.judged_on if trial.direction() else "return"
    scores, steps = endings.readouts[readout] * (trial.direction() or 1), endings.steps
    ways = _ways(horizon := _horizon(steps), endings)
    groups = {int(way): scores[ways == way] for way in np.unique(ways)}
    best = max(groups, key=lambda way: groups[way].mean())
    bad = [way for way in groups if way != best and _is_clearly_below(groups[way], groups[best])]
    why, longest = f"those clearly score worst on {readout}", None
    is_marked = _PENALTY in groups and not _pays_at_the_end(endings)
    if is_marked and _PENALTY not in bad and (best != _PENALTY or len(groups) == 1):
        bad, why = [*bad, _PENALTY], "that is how a task marks a failure"
    elif [*groups] == [_EARLY] and np.ptp(scores) and np.ptp(steps):
        is_survival, longest = np.corrcoef(steps, scores)[0, 1] > 0.9, int(steps.max())
        bad, why = [_EARLY] * bool(is_survival), f"the longer one lasts, the better its {readout}"
    if not bad:
        return None
    if best not in bad:
        means = [endings.readouts[readout][np.isin(ways, own)].mean() for own in (bad, [best])]
        why += f" ({' against '.join(amounts(*means))} for those that end {_WAYS[best]})"
    shown = [way for way in bad if way != _PENALTY or _EARLY not in bad]
    ends = listing([_WAYS[way] for way in shown]).replace(" and ", ", or ")
    meaning = f"A failure is taken to be an episode that ends {ends}: {why}."
    # Whether a last reward stands out is a matter of degree.
    if best == _LATE and _EARLY in bad:
        bad.append(_PENALTY)
    verb = "runs out of time" if bad == [_LATE] else "fails"
    test = partial(_ends_so, bad, horizon)
    return Criterion(verb, meaning, "scores", test, _LATE not in bad, longest)


def _ends_as_usual(env: Environment) -> bool:
    """MuJoCo's walkers can be made not to end on a fall, also inside a user's function. And a
    bonus for exploring pays as well for new lava as the task does for its goal."""
    if isinstance(env, GymEnvironment) and env.task in (*_WALKERS, "MiniGrid"):
        with env.factory() as sample:
            explores = re.search(r"<(Action|Position)Bonus\b", str(sample))
            return not explores and getattr(sample.unwrapped, "_terminate_when_unhealthy", True)
    return True


def known_criterion(trial: Trial) -> Criterion | None:
    """That of a task which says what a failure is, or is known."""
    if own := trial.env.judging.failure:
        meaning = f"A failure on {trial.env.name} is {own.meaning}."
        return Criterion(own.verb, meaning, "task", partial(_compared, own.readout, "<", own.below))
    if trial.env.task in _KNOWN and _ends_as_usual(trial.env):
        verb, what, test = _KNOWN[trial.env.task]
        meaning = f"A failure on {trial.env.name} is {what}."
        return Criterion(verb, meaning, "task", test, test in (_ends_early, _is_penalised))
    return None


def criterion_for(trial: Trial, played: Sequence[Endings]) -> Criterion | None:
    """For a user who named none, from the episodes of all the policies. None if nothing tells."""
    if (known := known_criterion(trial)) or isinstance(trial.env, RecordedObservations):
        return known
    endings = Endings.joined(played)
    for name in SUCCESS:
        if np.isfinite(_number(endings, name)).any():
            meaning = f"A failure is an episode that ends without the task's {name}."
            return Criterion("fails", meaning, "task", partial(_is_without, name))
    return None if trial.env.task == "MiniGrid" else _by_scores(endings, trial)


def _is_without(name: str, endings: Endings) -> Failed:
    return np.asarray(np.nan_to_num(_number(endings, name)) == 0)
