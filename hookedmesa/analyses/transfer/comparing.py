"""Whether two places' starts, dynamics and rewards differ, once their channels are lined up."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from hookedmesa.analyses.transfer.probing import Responses, standardised, unexplained
from hookedmesa.analyses.transfer.scaling import plainest

# In standard errors, allowing for the many channels that are tested.
CLEAR_START, CLEAR_DYNAMICS = 4.5, 6.0
# Two replays have parted once a channel differs by this share of its usual move.
PARTED, CURVES = 2e-3, 96
ByChannel = Float[np.ndarray, " channel"]


def _apart(
    first: Float[np.ndarray, "_a value"], second: Float[np.ndarray, "_b value"]
) -> np.ndarray:
    """How many standard errors lie between the means of two sets of episodes."""
    error = np.sqrt(first.var(axis=0) / len(first) + second.var(axis=0) / len(second))
    return np.asarray(np.abs(first.mean(axis=0) - second.mean(axis=0)) / (error + 1e-4))


def start_gaps(first: Responses, second: Responses) -> ByChannel:
    """Above 1 for each channel whose first value differs, in its mean or its spread."""
    unit = np.vstack([first.before, second.before]).std(axis=0) + 1e-9
    a, b = (np.nan_to_num(each.seen[:, 0]) / unit for each in (first, second))
    spreads = (np.abs(each - each.mean(axis=0)) for each in (a, b))
    return np.asarray(np.maximum(_apart(a, b), _apart(*spreads)) / CLEAR_START)


def _features(
    first: Responses, second: Responses, extra: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Of the steps of both places: states and actions, and those with random curves of them."""
    plain = np.vstack([np.hstack([own.before, own.acted[own.alive]]) for own in (first, second)])
    plain = standardised(plain if extra is None else np.hstack([plain, extra]))
    random, live = np.random.default_rng(0), max(1, plain.any(axis=0).sum())
    mixed = plain @ random.normal(0, live**-0.5, (plain.shape[1], CURVES))
    return plain, np.hstack([plain, np.tanh(mixed + random.normal(0, 1, CURVES))])


def _law_gaps(
    first: Responses, second: Responses, errors: np.ndarray, given: np.ndarray
) -> tuple[ByChannel, ByChannel]:
    """For what one model of both places leaves: whether that depends on the place, and how much."""
    given, split = (
        np.hstack([np.ones_like(given[:, :1]), given[:, given.any(axis=0)]]),
        len(first.before),
    )
    clarity, sizes = [], []
    for column in errors.T:
        products = np.split(column[:, None] * given, [split])
        sums = (own.by_episode(part) for own, part in zip((first, second), products, strict=True))
        clarity.append(_apart(*sums).max() / CLEAR_DYNAMICS)
        sizes.append(np.abs(products[0].mean(axis=0) - products[1].mean(axis=0)).max())
    return np.array(clarity), np.array(sizes)


def dynamics_gaps(first: Responses, second: Responses) -> ByChannel:
    """0 for each channel that moves alike from like states, and else by how much it does not."""
    # States that only the second place reaches would drown the others, if it is unstable.
    low, high = first.before.min(axis=0), first.before.max(axis=0)
    is_beyond = ((np.abs(second.seen - (low + high) / 2) > high - low) & (high > low)).any(axis=2)
    within = replace(second, seen=np.where(is_beyond[:, :, None], np.nan, second.seen))
    second = within if within.alive.sum() > 0.15 * second.alive.sum() else second
    plain, curved = _features(first, second)
    errors = unexplained(standardised(np.vstack([first.moves, second.moves])), curved)
    clarity, sizes = _law_gaps(first, second, errors, plain)
    # Noise that one place has and the other lacks moves no mean.
    parts = np.split(np.abs(errors), [len(first.before)])
    a, b = (part.mean(axis=0) + 0.02 for part in parts)
    is_noisier = (
        _apart(first.by_episode(parts[0]), second.by_episode(parts[1])) > CLEAR_DYNAMICS
    ) & (np.maximum(a, b) > 1.7 * np.minimum(a, b))
    sizes = sizes * ((clarity > 1) & (sizes > 0.01))
    return np.asarray(np.maximum(sizes, np.abs(a - b) * is_noisier))


class Pay(NamedTuple):
    """A step's reward in the second place is `gain` times the first's, plus `offset`, if `fits`."""

    gain: float = 1.0
    offset: float = 0.0
    fits: bool = True


def pay_of(first: Responses, second: Responses) -> Pay:
    """For places whose dynamics are alike."""
    paid, split = (
        np.concatenate([own.rewards[own.alive] for own in (first, second)]),
        len(first.before),
    )
    if min(split, len(paid) - split) < 2 * CURVES:
        return Pay()
    plain, curved = _features(first, second, np.vstack([first.moves, second.moves]))
    curved = np.hstack([curved, plain**2])
    a, b = np.split(paid, [split])
    if not (np.ptp(a) and np.ptp(b)):
        gain = b.mean() / a.mean() if a.mean() * b.mean() > 0 else 1.0
        return Pay(
            plainest(gain, 0), plainest(b.mean() - gain * a.mean(), 0), not (np.ptp(a) or np.ptp(b))
        )

    def differs(converted: np.ndarray) -> bool:
        errors = unexplained(standardised(np.append(a, converted)[:, None]), curved)
        clarity, sizes = _law_gaps(first, second, errors, plain)
        return bool(clarity[0] > 1 and sizes[0] > 0.02)

    if not differs(b):
        return Pay()
    # The conversion under which one model's errors are alike in both places, in all kinds of state.
    is_second = np.arange(len(paid)) >= split
    left = unexplained(np.column_stack([paid * ~is_second, paid * is_second, is_second]), curved)
    contrast = np.where(is_second, 1 / len(b), -1 / len(a))[:, None] * np.column_stack(
        [curved, np.ones(len(paid))]
    )
    apart = contrast.T @ left
    scale = np.linalg.lstsq(apart[:, 1:], -apart[:, 0])[0][0]
    for gain in (plainest(1 / scale, share / scale) for share in (0.06, 0.02, 0.002) if scale > 0):
        [shift] = np.linalg.lstsq(apart[:, 2:], -apart[:, 0] - apart[:, 1] / gain)[0]
        for offset in (0.0, plainest(-shift * gain, 0.01 * b.std())):
            if not differs((b - offset) / gain):
                return Pay(gain, offset)
    return Pay(fits=False)


def exact_pay(first: Float[np.ndarray, " step"], second: Float[np.ndarray, " step"]) -> Pay:
    """From the rewards for the very same steps."""
    gain, size = 1.0, np.abs(second).mean()
    if first.std() > 1e-6 * np.abs(first).mean():
        gain = float(np.polyfit(first, second, 1)[0])
    elif first.mean() * second.mean() > 0:
        gain = float(second.mean() / first.mean())
    gain = plainest(gain, 2e-3 * abs(gain))
    offset = float((second - gain * first).mean())
    offset = plainest(offset, 1e-3 * size) if abs(offset) > 5e-3 * size else 0.0
    fits = gain > 0 and np.abs(gain * first + offset - second).mean() <= 0.01 * size
    return Pay(gain, offset) if fits else Pay(fits=False)


class Parting(NamedTuple):
    """Where replays from the same starts first differ.

    Attributes:
        steps: For each episode, the step whose outcome differs, or -1.
        shares: Each channel's mean part in that first difference.
    """

    steps: Int[np.ndarray, " episode"]
    shares: ByChannel


def parting(first: Responses, second: Responses) -> Parting:
    unit = first.moves.std(axis=0) + 3e-3 * np.abs(first.before).max(axis=0) + 1e-9
    gaps = np.nan_to_num(np.abs(first.seen - second.seen)[:, 1:] / unit)
    has_parted = (gaps > PARTED).any(axis=2)
    steps = np.where(has_parted.any(axis=1), has_parted.argmax(axis=1), -1)
    at_first = gaps[steps >= 0, steps[steps >= 0]] ** 2
    return Parting(
        steps, (at_first / at_first.sum(axis=1, keepdims=True)).sum(axis=0) / max(len(at_first), 1)
    )


_PARAMETERS = {
    "body": "mass inertia ipos pos",
    "geom": "friction size solref solimp margin condim",
    "dof": "damping armature frictionloss",
    "jnt": "stiffness range",
    "actuator": "gear gainprm biasprm ctrlrange forcerange",
    "opt": "timestep gravity wind density viscosity integrator iterations",
}


def model_differences(first: Any, second: Any) -> list[str]:
    """Between two MuJoCo models of one build, such as "friction of foot_geom (0.9 to 1.9)"."""
    found = []
    for kind, names in _PARAMETERS.items():
        for name in names.split():
            a, b = (
                np.array([getattr(m.opt, name)], float)
                if kind == "opt"
                else getattr(m, f"{kind}_{name}")
                for m in (first, second)
            )
            if a.shape != b.shape:
                return []
            differs = ~np.isclose(a, b, rtol=1e-4)
            for place in {
                tuple(each[:1]): tuple(each) for each in np.argwhere(differs)[::-1]
            }.values():
                number = int(first.dof_jntid[place[0]] if kind == "dof" else place[0])
                owner = (
                    ""
                    if kind == "opt"
                    else getattr(first, "jnt" if kind == "dof" else kind)(number).name
                )
                of = "" if kind == "opt" else f" of {owner or f'{kind} {number}'}"
                found.append(f"{name}{of} ({a[place]:.4g} to {b[place]:.4g})")
    return found
