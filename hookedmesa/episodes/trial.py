"""Where and how episodes are run: an environment, seeds, a readout and a device, checked once."""

import copy
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, islice
from pathlib import Path
from typing import Self, TypeVar, Unpack, cast

import numpy as np
import torch
from numpy.typing import ArrayLike

from hookedmesa.envs.batched import BatchedEnvironment
from hookedmesa.envs.channels import checked_groups, checked_names
from hookedmesa.envs.gym_adapter import GymEnvironment
from hookedmesa.envs.protocol import FIRST_SEED, Environment, observation_shapes
from hookedmesa.envs.record import Episodes
from hookedmesa.envs.recorded import RecordedObservations
from hookedmesa.envs.recordings import MARKERS, Arrays
from hookedmesa.envs.resolve import EnvSource, GymOptions, refuse_gym_options, resolve_environment
from hookedmesa.envs.teams import seated
from hookedmesa.episodes.runner import check_can_sample
from hookedmesa.errors import InputError, check_count, option, unknown_name
from hookedmesa.formats.archives import read_arrays
from hookedmesa.formats.sources import PolicySource, load_policy
from hookedmesa.interventions.donors import as_agent
from hookedmesa.interventions.intervention import Agent, Intervened, members, unwrapped
from hookedmesa.policy.actor import refuse_told
from hookedmesa.policy.controllers import Controller
from hookedmesa.policy.encoder import as_tensor
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.names import name_apart
from hookedmesa.policy.wrapping import check_finite, resolve_device, working_dtype
from hookedmesa.workers import MAX_JOBS

DEFAULT_SEEDS, FIRST_FIT_SEED = 64, 30000
MAX_SEEDS, MAX_FIT_SEEDS, MAX_SEED = 20_000, 256, 2**32 - 1
Driver = TypeVar("Driver", HookedMesaPolicy, Controller)
DIRECTIONS = {"higher": 1, "lower": -1}
Observations = str | Path | ArrayLike | Mapping[str, ArrayLike] | Episodes | None


class TrialOptions(GymOptions, total=False):
    """The keywords that every analysis takes, beside those of `GymOptions`.

    Attributes:
        env: A Gymnasium id, a function that makes an environment, a batched simulator, or an
            `Environment`. By default the one that the policy's side files record, or else the
            shadow field.
        observations: A recording in place of an environment: a file, an array, a dict of
            arrays, or `Episodes`.
        channel_names: What to call each value of the observation.
        groups: Names for sets of channels and actions, which findings then use, as
            `{"left leg": {"channels": [5, 6, 7], "actions": [3, 4, 5]}}`.
        seeds: How many episodes, by default 64; or the seeds themselves.
        seed_start: The first seed. By default 10000.
        readout: The one to judge on.
        better: `higher` or `lower`: which way that readout is better. It is known for the return
            and for success.
        sample: Whether actions are drawn from each policy's distribution, with each seed's own
            random stream, rather than taken at their most likely.
        device: `cpu` or `cuda`.
        jobs: How many processes run the episodes. By default one for each core, if the work is
            long enough and runs no code of yours. Results do not depend on it.
        dask: The address of a Dask scheduler, whose workers run the episodes instead.
    """

    env: EnvSource
    observations: Observations
    channel_names: Sequence[str] | None
    groups: Mapping[str, Mapping[str, Sequence[int]]] | None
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
        better: Which way the user said that `readout` is better.
        notes: What sweeps found that a reader of the results should know.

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
    better: str | None = None
    notes: list[str] = field(default_factory=list, compare=False)
    # An analysis's own copies never change, so what is worked out for them holds for every sweep.
    _own: dict[HookedMesaPolicy, HookedMesaPolicy] = field(
        default_factory=dict, compare=False, repr=False
    )

    @classmethod
    def of(cls, *policies: Agent, **options: Unpack[TrialOptions]) -> Self:
        """Check the keywords of `TrialOptions`. `policies` are those that will be run."""
        for name in options.keys() - TrialOptions.__annotations__.keys():
            raise TypeError(str(unknown_name("keyword", name, TrialOptions.__annotations__)))
        device = resolve_device(options.get("device", "cpu"))
        observations, sample = options.get("observations"), options.get("sample", False)
        everyone = [member for agent in policies for member in members(as_agent(agent))]
        if observations is None:
            env = resolve_environment(options.get("env"), options, [p.info for p in everyone])
            if isinstance(env, GymEnvironment | BatchedEnvironment):
                env.info_keys.agents_to_come = len(policies)
        elif options.get("env") is not None:
            raise InputError(f"Pass {option('env')} or {option('observations')}, not both.")
        elif sample:
            raise InputError(f"{option('sample')} needs an environment, not a recording.")
        else:
            refuse_gym_options(options, "a recording is taken as it is")
            networks = [each for each in everyone if isinstance(each, HookedMesaPolicy)]
            if not networks or len(networks) < len(everyone):
                raise InputError("A controller needs an environment, not a recording.")
            for network in networks:
                refuse_told(network, "a recording lacks")
            env = RecordedObservations(_recorded_arrays(observations), networks)
            env.file = str(observations) if isinstance(observations, str | Path) else None
        if (names := options.get("channel_names")) is not None:
            env = copy.copy(env)
            env.channel_names = checked_names(names, observation_shapes(env))
        if groups := options.get("groups"):
            env = copy.copy(env)
            env.groups = {**env.groups, **checked_groups(groups, env)}
        seeds, start = options.get("seeds"), options.get("seed_start")
        if not isinstance(seeds, Iterable):
            listed = seeds_in(env, seeds, start)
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
            readout = readout or env.judging.main_readout
        jobs, dask = options.get("jobs"), options.get("dask")
        if jobs is not None:
            check_count("The number of jobs", jobs, 1, MAX_JOBS)
        if dask is not None and device.type != "cpu":
            raise InputError(f"{option('dask')} runs on CPUs. Leave out it or {option('device')}.")
        return cls(env, listed, readout, sample, device, jobs, dask, better=better)

    @property
    def judged_on(self) -> str:
        return self.readout or self.env.judging.main_readout

    def direction(self, readout: str | None = None) -> int | None:
        """1 if more of a readout is better, -1 if less is, and None if that is not known."""
        if self.better is not None and readout in (None, self.readout):
            return DIRECTIONS[self.better]
        return self.env.directions.get(readout or self.judged_on)

    def on(self, seeds: Iterable[int]) -> Self:
        """The same trial on other seeds."""
        return replace(self, seeds=list(seeds))

    def sensed_by(self, agent: Agent) -> Self:
        """The same trial, with any senses that a controller has of its own."""
        driver = unwrapped(agent)[0]
        env = driver.environment(self.env) if isinstance(driver, Controller) else self.env
        return self if env is self.env else replace(self, env=env)

    def held_out(self, fit_start: int | None = None) -> tuple[Self, Self]:
        """One trial to score on, and one to fit on. They overlap only if `fit_start` asks it."""
        seeds, size = self.seeds, min(len(self.seeds), MAX_FIT_SEEDS)
        if isinstance(self.env, RecordedObservations):
            if fit_start is not None:
                return self, self.on(seeds_in(self.env, None, fit_start)[:size])
            if (half := len(seeds) // 2) < 2:
                raise InputError("Fitting on one half and scoring the other needs 4 episodes.")
            return self.on(seeds[half:]), self.on(seeds[: min(half, size)])
        if fit_start is None:
            overlaps = min(seeds) < FIRST_FIT_SEED + size and max(seeds) >= FIRST_FIT_SEED
            fit_start = max(seeds) + 1 if overlaps else FIRST_FIT_SEED
        return self, self.on(seeds_in(self.env, size, fit_start))

    def require_interval(self) -> None:
        if len(set(self.seeds)) < max(2, len(self.seeds)):
            raise InputError("Comparing behaviour needs at least 2 seeds, all different.")

    def fitted(self, driver: Driver) -> Driver:
        if self.env.seats:
            driver = cast(Driver, seated(driver, self.env.seats))
        if self.sample:
            check_can_sample(driver)
        return driver if isinstance(driver, Controller) else self.env.fit(driver)

    def packed(self, fitted: HookedMesaPolicy) -> HookedMesaPolicy:
        return self._own.get(fitted) or fitted.for_episodes()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_own": {}}


def seeds_in(env: Environment, count: int | None = None, start: int | None = None) -> list[int]:
    """So many in a row. A recording's seeds are the indices of its episodes."""
    if isinstance(env, RecordedObservations):
        start, available = start or 0, len(env.lengths)
        check_count("The first recorded episode", start, 0, available - 1)
        count = available - start if count is None else count
        check_count("The number of recorded episodes", count, 1, available - start)
    else:
        count = DEFAULT_SEEDS if count is None else count
        start = FIRST_SEED if start is None else start
        check_count("The number of seeds", count, 1, MAX_SEEDS)
        check_count("The first seed", start, 0, MAX_SEED - count + 1)
    return list(range(start, start + count))


def seeds_from(first: int, taken: Collection[int]) -> Iterator[int]:
    return (seed for n in count(first) if (seed := n % (MAX_SEED + 1)) not in taken)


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


def _private_agent(source: PolicySource, device: str) -> Agent:
    agent = as_agent(source)
    if isinstance(agent, Intervened):
        return replace(agent, policy=_private_agent(agent.policy, device))
    return copy.copy(agent) if isinstance(agent, Controller) else private_copy(agent, device)


def prepare_agents(
    sources: Sequence[PolicySource], options: TrialOptions
) -> tuple[Trial, list[Agent]]:
    """What every analysis does first: load its agents, and check that they can be run."""
    agents = [_private_agent(source, options.get("device", "cpu")) for source in sources]
    name_apart([agent for agent in agents if not isinstance(agent, Intervened)])
    trial = Trial.of(*agents, **options)

    def fitted(agent: Agent) -> Agent:
        if isinstance(agent, Intervened):
            return replace(agent, policy=fitted(agent.policy))
        return trial.fitted(agent)  # type: ignore[type-var]

    agents = list(map(fitted, agents))
    networks = (each for each in agents if isinstance(each, HookedMesaPolicy))
    trial._own.update({each: each.for_episodes() for each in networks})
    return trial, agents


def prepare(
    sources: Sequence[PolicySource], options: TrialOptions
) -> tuple[Trial, list[HookedMesaPolicy]]:
    """The same, for an analysis that looks inside networks."""
    trial, agents = prepare_agents([load_policy(source) for source in sources], options)
    if odd := [agent.info.name for agent in agents if not isinstance(agent, HookedMesaPolicy)]:
        raise InputError(
            f"This looks inside one network, and the team of {odd[0]} cannot be made into one. "
            "That takes plain Sequential networks without memory or masks."
        )
    return trial, [agent for agent in agents if isinstance(agent, HookedMesaPolicy)]
