"""Where and how episodes are run: an environment, seeds, a readout and a device, checked once."""

import copy
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Self, Unpack

import numpy as np
import torch
from numpy.typing import ArrayLike

from hookedmesa.envs.channels import checked_names
from hookedmesa.envs.protocol import DEFAULT_SEEDS, MAX_SEED, MAX_SEEDS, Environment
from hookedmesa.envs.record import Episodes
from hookedmesa.envs.recorded import RecordedObservations
from hookedmesa.envs.recordings import MARKERS, Arrays
from hookedmesa.envs.resolve import EnvSource, GymOptions, refuse_gym_options, resolve_environment
from hookedmesa.episodes.tape import Tape
from hookedmesa.errors import InputError, check_count, option, unknown_name
from hookedmesa.formats.arrays import read_arrays
from hookedmesa.formats.sources import PolicySource, load_policy
from hookedmesa.policy.encoder import as_tensor
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.names import name_apart
from hookedmesa.policy.wrapping import check_finite, resolve_device, working_dtype
from hookedmesa.workers import MAX_JOBS

DIRECTIONS = {"higher": 1, "lower": -1}
Observations = str | Path | ArrayLike | Mapping[str, ArrayLike] | Episodes | None


class TrialOptions(GymOptions, total=False):
    """The keywords that every analysis takes, beside those of `GymOptions`.

    Attributes:
        env: A Gymnasium id, a function that makes an environment, or an `Environment`. By
            default the one that the policy's side files record, or else the shadow field.
        observations: A recording in place of an environment: a file, an array, a dict of
            arrays, or `Episodes`.
        channel_names: What to call each value of the observation.
        seeds: How many episodes, by default 64; or the seeds themselves.
        seed_start: The first seed. By default 10000.
        readout: The one to judge on.
        better: `higher` or `lower`: which way that readout is better. It is known for the return
            and for success.
        sample: Whether actions are drawn from each policy's distribution, with each seed's own
            random stream, rather than taken at their most likely.
        device: `cpu` or `cuda`.
        jobs: How many processes run a Gymnasium environment's episodes. By default one for each
            core, if the work is long enough. Results do not depend on it.
        dask: The address of a Dask scheduler, whose workers run the episodes instead.
    """

    env: EnvSource
    observations: Observations
    channel_names: Sequence[str] | None
    seeds: int | Iterable[int] | None
    seed_start: int | None
    readout: str | None
    better: str | None
    sample: bool
    device: str
    jobs: int | None
    dask: str | None


@dataclass(frozen=True)
class Trial:
    """What `sweep` runs on. `Trial.of` builds one from the keywords that analyses take.

    Attributes:
        env: The environment.
        seeds: One episode is run for each.
        readout: The one that the user asked to judge on, if any.
        sample: Whether actions are drawn rather than taken at their most likely.
        device: Where the policies are.
        jobs: How many local processes to use, if the user said.
        dask: The address of a Dask scheduler to use instead.
        tape: It keeps the actions of episodes that the viewer may show.
        better: Which way the user said that `readout` is better.

    Example:
        >>> Trial.of(env="CartPole-v1", seeds=3).seeds
        [10000, 10001, 10002]
    """

    env: Environment
    seeds: list[int]
    readout: str | None = None
    sample: bool = False
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    jobs: int | None = None
    dask: str | None = None
    tape: Tape | None = None
    better: str | None = None

    @classmethod
    def of(cls, *policies: HookedMesaPolicy, **options: Unpack[TrialOptions]) -> Self:
        """Check the keywords of `TrialOptions`. `policies` are those that will be run."""
        for name in options.keys() - TrialOptions.__annotations__.keys():
            raise TypeError(str(unknown_name("keyword", name, TrialOptions.__annotations__)))
        device = resolve_device(options.get("device", "cpu"))
        observations, sample = options.get("observations"), options.get("sample", False)
        if observations is None:
            env = resolve_environment(options.get("env"), options, [p.info for p in policies])
        elif options.get("env") is not None:
            raise InputError(f"Pass {option('env')} or {option('observations')}, not both.")
        elif sample:
            raise InputError(f"{option('sample')} needs an environment, not a recording.")
        else:
            refuse_gym_options(options, "a recording is taken as it is")
            env = RecordedObservations(_recorded_arrays(observations), policies)
            env.inputs = (str(observations),) if isinstance(observations, str | Path) else ()
        if (names := options.get("channel_names")) is not None:
            env = copy.copy(env)
            env.channel_names = checked_names(names, env.observation_shapes())
        seeds, start = options.get("seeds"), options.get("seed_start")
        if not isinstance(seeds, Iterable):
            listed = env.seeds(seeds, start)
        elif start is None:
            listed = checked_seeds(seeds)
        else:
            raise InputError("seed_start goes with a number of seeds, not with a list of them.")
        readout = options.get("readout")
        if readout is not None and readout not in env.judged:
            raise unknown_name("readout", readout, env.judged)
        if (better := options.get("better")) is not None:
            if better not in DIRECTIONS:
                raise unknown_name(f"value of {option('better').rstrip('=')}", better, DIRECTIONS)
            readout = readout or env.main_readout
        jobs, dask = options.get("jobs"), options.get("dask")
        if jobs is not None:
            check_count("The number of jobs", jobs, 1, MAX_JOBS)
        if dask is not None and device.type != "cpu":
            raise InputError(f"{option('dask')} runs on CPUs. Leave out it or {option('device')}.")
        return cls(env, listed, readout, sample, device, jobs, dask, better=better)

    @property
    def judged_on(self) -> str:
        return self.readout or self.env.main_readout

    def direction(self, readout: str | None = None) -> int | None:
        """1 if more of a readout is better, -1 if less is, and None if that is not known."""
        if self.better is not None and readout in (None, self.readout):
            return DIRECTIONS[self.better]
        return self.env.directions.get(readout or self.judged_on)

    def on(self, seeds: Iterable[int]) -> Self:
        """The same trial on other seeds."""
        return replace(self, seeds=list(seeds))

    def taped(self, most_seeds: int = DEFAULT_SEEDS) -> Self:
        """The same trial, keeping every episode of its first seeds. A recording has none."""
        seeds = self.seeds[:most_seeds]
        if isinstance(self.env, RecordedObservations) or (self.tape and self.tape.seeds == seeds):
            return self
        return replace(self, tape=Tape(seeds))

    def held_out(self, fit_start: int | None = None) -> tuple[Self, Self]:
        """One trial to score on, and one to fit on."""
        scored, fitted = self.env.held_out(self.seeds, fit_start)
        return self.on(scored), self.on(fitted)

    def require_interval(self) -> None:
        if len(set(self.seeds)) < max(2, len(self.seeds)):
            raise InputError("Comparing behaviour needs at least 2 seeds, all different.")

    def fitted(self, policy: HookedMesaPolicy) -> HookedMesaPolicy:
        if self.sample:
            policy.require_distribution()
        return self.env.fit(policy)


def checked_seeds(seeds: Iterable[int]) -> list[int]:
    try:
        listed = [operator.index(seed) for seed in islice(seeds, MAX_SEEDS + 1)]
    except TypeError as error:
        raise InputError("seeds must be whole numbers, such as range(10000, 10064).") from error
    if not 1 <= len(listed) <= MAX_SEEDS:
        raise InputError(f"A rollout takes between 1 and {MAX_SEEDS:,} seeds.")
    for seed in (min(listed), max(listed)):
        check_count("A seed", seed, 0, MAX_SEED)
    return listed


def _recorded_arrays(source: Observations) -> Arrays:
    """By a Dict's keys, or under the key "", with any markers of where episodes are."""
    named: dict[str, np.ndarray]
    if isinstance(source, Episodes):
        recorded = source.observations
        parts = recorded if isinstance(recorded, dict) else {"": recorded}
        source = parts | {"lengths": source.alive.sum(dim=1)}
    if isinstance(source, str | Path):
        named = read_arrays(Path(source))
    else:
        given = source if isinstance(source, Mapping) else {"": source}
        named = {key: as_tensor(part).detach().cpu().numpy() for key, part in given.items()}  # type: ignore[arg-type]
    markers = {name: named.pop(name) for name in MARKERS if name in named}
    chosen = next((name for name in ("observations", "obs") if name in named), None)
    if chosen is not None or len(named) == 1:
        return {"": named[next(iter(named)) if chosen is None else chosen]} | markers
    return named | markers


def private_copy(source: PolicySource, device: str | torch.device) -> HookedMesaPolicy:
    """For an analysis, so that the caller's policy stays as it is."""
    policy = load_policy(source)
    if policy.has_hooks:
        raise InputError(
            f"{policy.info.name} has hooks attached, which this analysis would leave out. "
            "Call reset_hooks(including_permanent=True) first."
        )
    check_finite(policy)
    return copy.deepcopy(policy).to(resolve_device(device), working_dtype(policy.net)).eval()


def prepare(
    sources: Sequence[PolicySource], options: TrialOptions
) -> tuple[Trial, list[HookedMesaPolicy]]:
    """What every analysis does first: load its policies, and check that they can be run."""
    policies = [private_copy(source, options.get("device", "cpu")) for source in sources]
    name_apart(policies)
    trial = Trial.of(*policies, **options)
    return trial, [trial.fitted(policy) for policy in policies]
