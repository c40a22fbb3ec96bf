"""Running a trace."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count, islice
from typing import Unpack

import numpy as np
import pandas as pd
import torch

from hookedmesa.analyses.channels import METHODS
from hookedmesa.analyses.common import describe_run, site_to_edit
from hookedmesa.analyses.directions import Directions, DirectionSource
from hookedmesa.analyses.trace.corruption import Corrupt, corruption_of
from hookedmesa.analyses.trace.replay import StateSample
from hookedmesa.analyses.trace.restoring import (
    Loss,
    Restoration,
    Restorer,
    by_site,
    memory_entry,
    split_around,
    windows_of,
)
from hookedmesa.analyses.trace.result import TraceResult
from hookedmesa.analyses.trace.scoring import (
    CELL_COLUMNS,
    UNIT_COLUMNS,
    direction_row,
    map_cells,
    unit_sets,
    unit_table,
    whole_sites,
)
from hookedmesa.analyses.trace.search import rank_units, smallest_sets
from hookedmesa.analyses.watch.playback import ShownAgent
from hookedmesa.analyses.watch.replays import Replays, by_seed, each_alone, edited_replays
from hookedmesa.envs.recorded import RecordedObservations
from hookedmesa.episodes.trial import Trial, TrialOptions, prepare
from hookedmesa.errors import InputError, check_count, option, unknown_name
from hookedmesa.formats.sources import PolicySource
from hookedmesa.interventions.donors import Live
from hookedmesa.interventions.intervention import Intervened
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.names import distinct
from hookedmesa.policy.sites import ACTION, LOGITS, MEAN, MEMORY, STD, Site


def replays_of(scored: Restorer, circuit: Mapping[str, Sequence[int]]) -> list[Replays]:
    policy, trial, loss = scored.policy, scored.trial, scored.clean - scored.corrupted
    players = each_alone([policy], ["clean"], trial.seeds, [scored.clean])
    role = f"With {scored.corruption.description}. The channels below are the true ones."
    corrupted = Intervened(policy, scored.corrupting, "corrupted")
    players.append(ShownAgent(corrupted, role, by_seed(trial.seeds, scored.corrupted), 0))
    sign, shows = np.sign(loss.mean()), "the corruption changes most"
    clarity = sign * loss
    if circuit:
        restoration = Restoration.of((site, unit) for site in circuit for unit in circuit[site])
        [scores], arm = scored.scores([restoration]), restoration.interventions(Live(policy))
        restored = Intervened(policy, [*scored.corrupting, *arm], "restored")
        role = "Corrupted too, with the circuit's units given their clean values at every step."
        players.append(ShownAgent(restored, role, by_seed(trial.seeds, scores), 0))
        clarity = np.minimum(clarity, sign * (scores - scored.corrupted))
        shows = "the circuit undoes the largest change"
    return edited_replays(trial, players, clarity, shows, circuit)


def _sites(policy: HookedMesaPolicy, layer: str | Sequence[str] | None) -> list[Site]:
    """In the order of the forward pass."""
    names = [layer] if isinstance(layer, str) else list(layer or ())
    if not names:
        names = [MEMORY, *policy.hidden_layers] if policy.has_memory else [*policy.hidden_layers]
    if not names:
        raise InputError(
            f"{policy.info.name} has no hidden layer to trace. ablate with {option('channels')} "
            "shows which inputs it depends on."
        )
    for name in {ACTION, LOGITS, MEAN, STD}.intersection(names):
        raise InputError(f"{name} is the policy's output. Trace a site inside the network.")
    chosen = {site_to_edit(policy, name).name for name in names}
    return [site for name, site in policy.sites.items() if name in chosen]


def _confirming(fitting: Restorer, scored: Trial) -> Restorer:
    """On twice as many seeds, that follow the fitting ones. A recording has no more to give."""
    if isinstance(scored.env, RecordedObservations):
        return fitting
    seeds, taken = fitting.trial.seeds, set(scored.seeds)
    unused = (seed for seed in count(seeds[-1] + 1) if seed not in taken)
    return Restorer(fitting.policy, fitting.corruption, scored.on(islice(unused, 2 * len(seeds))))


def trace(
    policy: PolicySource,
    corrupt: Corrupt,
    *,
    method: str | None = None,
    layer: str | Sequence[str] | None = None,
    directions: Sequence[DirectionSource] = (),
    window: int | None = None,
    **options: Unpack[TrialOptions],
) -> TraceResult:
    """Corrupt some inputs, and find the units and steps whose clean values undo the damage.

    Args:
        policy: A bundled name, a file or a policy.
        corrupt: Channels by number or by name, keys of a Dict, or `patch:ROWS:COLUMNS` of an
            image; `KEY:` goes in front for part of one key. Or a function from a batch of
            observations to the corrupted batch.
        method: What named inputs are replaced with: `mean` (the default), `zero` or `resample`.
        layer: The site or sites to search. By default, every hidden layer and the memory.
        directions: To restore as well, named as for `steer`, at the last of those sites.
        window: How many steps a window of the map holds.
        **options: The environment and the seeds, as for `Trial.of`.

    Example:
        >>> result = trace("small-signature-terminal", corrupt=[2, 3], layer="net.3", seeds=8)
        >>> list(result.circuit)
        ['net.3']
    """
    if method is not None and method not in METHODS:
        raise unknown_name("method", method, METHODS)
    if window is not None:
        check_count("The number of steps in a window", window, 1, 10**9)
    trial, [ready] = prepare([policy], options)
    if callable(corrupt):
        # It may keep a random stream of its own, which each worker would begin again.
        trial = replace(trial, jobs=1, dask=None)
    trial, fitting = trial.held_out()
    trial.require_interval()
    sites = _sites(ready, layer)
    corruption = corruption_of(corrupt, method, ready, fitting)
    finder = Directions(ready, sites[-1], fitting)
    found = [finder.find(source) for source in directions]

    circuit, within, entry = dict[str, list[int]](), dict[str, list[int] | None](), None
    cells = pd.DataFrame(columns=CELL_COLUMNS)
    units = pd.DataFrame(columns=UNIT_COLUMNS)
    # A user's corruption may draw noise, and the same call should give the same result.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        scored = Restorer(ready, corruption, trial)
        searched = Restorer(ready, corruption, fitting)
        windows = windows_of(scored, window)
        loss = Loss.of(scored, searched)
        if loss.is_clear:
            sample = StateSample(searched, sites)
            rankings = [rank_units(sample, site) for site in sites]
            smallest, own = smallest_sets(searched, _confirming(searched, trial), sample, rankings)
            circuit = {site: by_site(smallest)[site] for site in own if site in by_site(smallest)}
            within = {site: by_site(u)[site] if u else None for site, u in own.items()}
            entry = memory_entry(searched, scored) if ready.has_memory else None
            if entry is not None and window is None:
                windows = split_around(windows, entry.step)
            targets = [
                *whole_sites(scored, sites),
                *unit_sets(scored, smallest, own),
            ]
            for name, (_, basis) in zip(distinct([n for n, _ in found]), found, strict=True):
                targets.append(direction_row(scored, sites[-1], name, basis))
            cells = map_cells(scored, targets, windows)
            units = unit_table(scored, smallest, rankings)
        replays = replays_of(scored, circuit)
    run = describe_run(
        [ready],
        trial,
        corruption.notes,
        finder.files,
        corruption=corruption.description,
        layers=[site.name for site in sites],
        readout=trial.judged_on,
        fit_seed_start=fitting.seeds[0],
    )
    return TraceResult(run, loss, circuit, within, cells, units, entry, replays)
