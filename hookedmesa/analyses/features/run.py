"""Fitting a dictionary, and running the policy on its reconstruction."""

import math
from typing import Unpack

import pandas as pd

from hookedmesa.analyses.common import describe_run, site_to_edit
from hookedmesa.analyses.directions import dictionary_trial, fitting_rows
from hookedmesa.analyses.effects import effect_columns
from hookedmesa.analyses.features.examples import Gallery
from hookedmesa.analyses.features.result import COMPONENTS, DICTIONARY, MEAN, RANDOM, FeaturesResult
from hookedmesa.analyses.features.watching import EXAMPLE_EPISODES, Fidelity, TopStates
from hookedmesa.directions.basis import Components, Features
from hookedmesa.directions.dictionary import FitSettings, fit_dictionary
from hookedmesa.episodes.sweep import sweep
from hookedmesa.episodes.trial import Trial, TrialOptions, prepare
from hookedmesa.errors import InputError, option
from hookedmesa.formats.sources import PolicySource
from hookedmesa.interventions.edits import Reconstruct
from hookedmesa.interventions.intervention import Intervention
from hookedmesa.stats.bootstrap import has_gap


def _unseen(trial: Trial, fitting: Trial, notes: list[str]) -> Trial:
    scored, fitted = trial.held_out()[0], set(fitting.seeds)
    scored.require_interval()
    seeds = [seed for seed in scored.seeds if seed not in fitted]
    span = f"Episodes {fitting.seeds[0]} to {fitting.seeds[-1]} fit the dictionary"
    if len(seeds) < 2:
        raise InputError(f"{span}, so they cannot score it. Pass another {option('seed_start')}.")
    if len(seeds) < len(scored.seeds):
        notes.append(f"{span}, so they were left out of the scores.")
    return trial.on(seeds)


def _feature_table(fidelity: Fidelity, gallery: Gallery) -> pd.DataFrame:
    energy, examples = fidelity.energies[DICTIONARY], gallery.by_feature()
    numbers = range(1, len(energy) + 1)
    return pd.DataFrame(
        {
            "feature": numbers,
            "active_share": fidelity.firings[DICTIONARY] / fidelity.places,
            "energy_share": energy / energy.sum(),
            "traits": [gallery.traits(examples[n]) if n in examples else "" for n in numbers],
        }
    )


def features(
    policy: PolicySource,
    *,
    layer: str | None = None,
    size: int | None = None,
    active: int | None = None,
    steps: int | None = None,
    **options: Unpack[TrialOptions],
) -> FeaturesResult:
    """Fit a top-k sparse autoencoder at a site, and score it on other episodes.

    With the defaults, its feature N is the direction `feature:N`.

    Args:
        policy: A bundled name, a file or a policy.
        layer: Any site of the actor. By default, the last hidden layer.
        size: How many features. By default four for each unit, and at most 512.
        active: How many are active at once. By default one for every eight units, from 2 to 8.
        steps: Of Adam, each on 256 rows. By default 1,500.
        **options: The environment and the seeds, as for `Trial.of`.

    Example:
        >>> features("small-reward", size=32, steps=50, seeds=4).dictionary.size
        32
    """
    trial, [ready] = prepare([policy], options)
    site, fitting, notes = site_to_edit(ready, layer), dictionary_trial(trial), list[str]()
    settings = FitSettings.at(site.units, size, active, steps)
    trial = _unseen(trial, fitting, notes)
    states, rows = fitting_rows(ready, site, fitting)
    dictionary, random = (fit_dictionary(rows, settings, site.name, r) for r in (False, True))
    coders: dict[str, Features] = {
        DICTIONARY: dictionary,
        COMPONENTS: Components.of(rows, settings.active),
        RANDOM: random,
        MEAN: Components.of(rows, 0),
    }

    fidelity, top_states = Fidelity(site, coders, trial), TopStates(site, dictionary, trial)
    [unedited] = sweep(ready, [[]], trial, watchers=[fidelity, top_states], label="Encoding")
    arms = [[Intervention(site.name, Reconstruct(coder))] for coder in coders.values()]
    runs = dict(zip(coders, sweep(ready, arms, trial, label="Reconstructing"), strict=True))
    readout = trial.judged_on
    cells = [
        {"layer": site.name, "reconstruction": name, "readout": readout}
        | fidelity.variance_explained(name).columns("variance_explained")
        | {"dead": int((firings == 0).sum()) if name in (DICTIONARY, RANDOM) else math.nan}
        | effect_columns(runs[name], unedited, trial)
        | {"mean_return": float(runs[name]["return"].mean())}
        for name, firings in fidelity.firings.items()
    ]
    if settings != FitSettings.at(site.units) or not trial.env.repeats:
        notes.append(
            "Another command would not fit this dictionary again: save it, and use FILE:N."
        )
    else:
        notes.append("To steer, ablate or trace feature N, name the direction feature:N.")
    if len(trial.seeds) > EXAMPLE_EPISODES:
        notes.append(f"Examples come from the first {EXAMPLE_EPISODES} episodes.")
    gallery = Gallery.of(top_states.examples(), site, states.obs, trial.env.channel_names)
    run = describe_run(
        [ready],
        trial,
        notes,
        layer=site.name,
        readout=readout,
        fit_seeds=len(fitting.seeds),
        fit_seed_start=fitting.seeds[0],
        **vars(settings),
    )
    return FeaturesResult(
        run,
        pd.DataFrame(cells),
        _feature_table(fidelity, gallery),
        dictionary,
        gallery,
        baseline=float(unedited[readout].mean()),
        unedited_return=float(unedited["return"].mean()),
        site_matters=bool(has_gap(unedited[readout], runs[MEAN][readout])),
    )
