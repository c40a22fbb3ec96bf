"""Many lists of interventions, run as one batch."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial

import torch

from hookedmesa.envs.record import Readouts, join_readouts
from hookedmesa.episodes import replays
from hookedmesa.episodes.arms import ArmsActor
from hookedmesa.episodes.batches import run_episodes
from hookedmesa.episodes.loop import Move, Watcher
from hookedmesa.episodes.runner import Runner
from hookedmesa.episodes.spans import Arm
from hookedmesa.episodes.trial import Trial
from hookedmesa.errors import InputError
from hookedmesa.interventions.donors import Live, OwnEpisodes
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.hooks import HookList
from hookedmesa.policy.layers import has_torch_hooks
from hookedmesa.policy.sites import ACTION
from hookedmesa.policy.step import Step
from hookedmesa.workers import one_thread

logger = logging.getLogger(__name__)
# Below this, torch's waiting threads take more from the simulators than they give the policy.
FEWEST_WEIGHTS_FOR_THREADS = 1_000_000


def _runs_users_functions(policies: Iterable[HookedMesaPolicy], arms: Sequence[Arm]) -> bool:
    """Those may collect what they see, which a worker would lose."""
    if any(each.has_hooks or any(map(has_torch_hooks, each.modules())) for each in policies):
        return True
    parts = (part for arm in arms for each in arm for part in (each.edit, each.donor, each.when))
    functions = (
        part.func if isinstance(part, partial) else part for part in parts if part is not None
    )
    return not all(str(getattr(f, "__module__", "")).startswith("hookedmesa.") for f in functions)


def sweep(
    policy: HookedMesaPolicy,
    arms: Sequence[Arm],
    trial: Trial,
    *,
    watchers: Sequence[Watcher] = (),
    fwd_hooks: HookList = (),
    exact: bool = False,
    label: str = "Running episodes",
) -> list[Readouts]:
    """Run each arm on every seed, and give each arm's readouts.

    An arm equals a `rollout` with those interventions, to rounding. Work that a wholly replaced
    site makes needless is left out. Neighbouring arms that hold the same `Intervention` object
    share one call of its `when`, which can tell them apart by `step.arms`.

    Args:
        policy: The recipient.
        arms: Lists of interventions. An empty one is the baseline.
        trial: The environment and the seeds.
        watchers: They see every step.
        fwd_hooks: Hooks for every arm.
        exact: Whether to run the policy's own modules, in place of faster kernels.
        label: For the progress bar.

    Example:
        >>> from hookedmesa import Intervention
        >>> policy = HookedMesaPolicy.from_pretrained("small-signature-terminal")
        >>> baseline, silenced = sweep(policy, [[], [Intervention("net.3")]], Trial.of(seeds=8))
        >>> bool(silenced["return"].mean() < baseline["return"].mean())
        True
    """
    if not arms:
        raise InputError("A sweep needs at least one arm.")
    trial.env.check_repeats()
    donors = [each.donor for arm in arms for each in arm]
    involved = {policy, *(d.policy for d in donors if isinstance(d, Live | OwnEpisodes))}
    recipient = Runner(policy, trial, fwd_hooks, packed=not exact)
    keep = [site for watcher in watchers for site in watcher.sites]

    is_users = bool(fwd_hooks) or _runs_users_functions(involved, arms)
    if is_users and trial.dask is not None:
        logger.warning("Hooks and functions of your own run in this process, not on Dask.")
    # An exact run keeps its batch whole, so that a hook which changes nothing leaves it the same.
    portable = not (is_users or exact)
    weights = sum(weight.numel() for each in involved for weight in each.net.parameters())

    def run(actor: Callable[[Step], Move], on: Trial) -> list[Readouts]:
        masks = isinstance(actor, ArmsActor) and actor.needs_masks
        return run_episodes(actor, on, len(arms), watchers, masks, label, portable)

    with ExitStack() as stack:
        for each in (each for each in involved if each.training):
            stack.callback(each.train)
            each.eval()
        if trial.env.worker_rows and weights < FEWEST_WEIGHTS_FOR_THREADS:
            stack.enter_context(one_thread())
        # Users' hooks may keep tensors, which inference mode would make useless to them.
        stack.enter_context(torch.no_grad() if exact else torch.inference_mode())
        unrun = replays.unrun_donors(arms)
        if not unrun:
            return run(ArmsActor(recipient, arms, trial, keep, not exact), trial)
        assert not watchers, "A watcher cannot follow a sweep that runs in blocks of seeds."
        open_loop = replays.is_open_loop(recipient, arms, trial)
        held = [ACTION] * len(arms) if open_loop else [s for sites in unrun.values() for s in sites]
        blocks, own = [], []
        for block in replays.in_blocks(trial, sum(recipient.policy.site(s).size for s in held)):
            if open_loop:
                table, readouts = replays.tabulated_actions(recipient, arms, block)
                blocks.append(run(lambda step, t=table: Move(t[step.places, step.number]), block))  # type: ignore[misc]
            else:
                recorded, readouts = replays.with_replays(arms, block)
                blocks.append(run(ArmsActor(recipient, recorded, block, keep, not exact), block))
            own.append(readouts)
    for donor in unrun:
        donor.readouts = join_readouts([readouts[donor] for readouts in own])
    return [join_readouts(parts) for parts in zip(*blocks, strict=True)]


def baseline(policy: HookedMesaPolicy, trial: Trial) -> Readouts:
    """The readouts without any intervention."""
    return sweep(policy, [[]], trial, label=f"Running {policy.info.name}")[0]
