"""`repair` from top to bottom: watch the policy, search for edits, confirm them, and choose one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, Unpack

import numpy as np

from hookedmesa.analyses.common import default_steps, describe_policy, describe_run, listed
from hookedmesa.analyses.export.building import EDITED_FROM, built_in, origin
from hookedmesa.analyses.failures.criteria import FailureSource, users_criterion
from hookedmesa.analyses.failures.history import PILOT_SEEDS, History, history_of
from hookedmesa.analyses.repair.confirm import Rung, Tested, confirm, simplest_enough
from hookedmesa.analyses.repair.edits import Edit
from hookedmesa.analyses.repair.goal import FAILURES, Goal, Measure, Simulator
from hookedmesa.analyses.repair.journal import Journal
from hookedmesa.analyses.repair.result import RepairResult
from hookedmesa.analyses.repair.search import Search
from hookedmesa.analyses.repair.teacher import taught
from hookedmesa.analyses.stress.changes import ChangesSource, is_masked, with_changes
from hookedmesa.analyses.transfer.places import second_place
from hookedmesa.analyses.watch.picks import clearest, pick, worst
from hookedmesa.analyses.watch.replays import Replays, each_alone
from hookedmesa.envs.resolve import EnvSource
from hookedmesa.envs.wrappers.table import Wrap
from hookedmesa.episodes.trial import (
    FIRST_FIT_SEED,
    Trial,
    TrialOptions,
    prepare_agents,
    seeds_from,
)
from hookedmesa.errors import InputError, check_count, option
from hookedmesa.formats.native.policy_file import policy_to_bytes
from hookedmesa.formats.sources import PolicySource
from hookedmesa.interventions.intervention import Agent, network_of
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.progress import track
from hookedmesa.workers import one_thread

# By default. A simulator that is quicker than MuJoCo usually has shorter episodes, too.
USUAL_STEPS, STEPS_IF_QUICK, MOST_EPISODES = 1_400_000, 1_000_000, 6000
FEWEST_EPISODES, MOST_STEPS = 200, 1_000_000_000
# Of the budget: the policy as it is, and the search. The rest confirms.
WATCHING_PORTION, SEARCH_PORTION = 0.05, 0.63
FIRST_SEEDS, MOST_WATCHED, MOST_FRESH, CONTROLS = 24, 256, 4096, 8
TEACHING_SEEDS, IN_PYTHON = 96, "In Python, result.policy is the edited one."


def _finished(rung: Rung, original: Agent, sample: bool) -> Rung:
    """As one network that says what it is, so that the very thing that is saved is confirmed."""
    if (network := network_of(original)) is None:
        return replace(rung, unsaved=f"A controller has no file. {IN_PYTHON}")
    try:
        policy = built_in(rung.agent)
        history = filter(None, [original.info.provenance, f"Repaired by {rung.words}."])
        info = replace(policy.info, name=f"{original.info.name}, repaired", source=None, notes=())
        training = {**info.training, EDITED_FROM: origin(network)}
        info = replace(info, provenance=" ".join(history), sha256=None, training=training)
        policy = policy.variant(info=info)
        policy_to_bytes(policy)
    except InputError as error:
        return replace(rung, unsaved=f"It has no file. {IN_PYTHON} {error}")
    if sample and policy.distribution is None:
        return replace(rung, unsaved=f"It has no file, since one could not sample. {IN_PYTHON}")
    return replace(rung, agent=policy)


def _rung(edit: Edit, search: Search, goal: Goal) -> Rung:
    editor, agent = search.preview.editor, search.preview.editor.edited(edit)
    controls = list(map(editor.edited, search.proposals.at_random(edit, CONTROLS)))
    steps = goal.row(search.race.scores[edit], "steps").mean()
    rivals = {editor.words(own): fits for own, fits in search.about_as_good(edit).items()}
    words, edits = editor.words(edit), editor.to_json(edit)
    hoped, oversteps = search.race.merit(edit), search.preview.oversteps(edit)
    return Rung(agent, controls, words, edits, edit.numbers, hoped, steps, rivals, oversteps)


def _replays(agent: Agent, tested: Tested, trial: Trial) -> list[Replays]:
    """Before and after. An edit that is not confirmed opens on a typical gain."""
    goal, (scores, _, baseline) = tested.goal, tested.outcome
    judged = [goal.row(own, trial.judged_on) for own in (baseline, scores)]
    rung, seeds, trial = tested.candidate, tested.seeds, trial.on(tested.seeds)
    before, after = each_alone([agent, rung.agent], ["before", "after"], seeds, judged)
    doubt = "" if tested.confirmed else " This is not confirmed."
    shown = [before, replace(after, role=f"The edit: {rung.words}.{doubt}")]
    for side, own in enumerate((baseline, scores)):
        shown[side] = replace(shown[side], failed=np.compress(goal.row(own, FAILURES), seeds))
    new, old = ([goal.merit(one[:, None]) for one in own.T] for own in (scores, baseline))
    gains = np.subtract(new, old)
    picks = [
        pick("Typical", seeds, -np.abs(gains - np.median(gains)), "the gain is the median"),
        worst(trial, shown[1:]),
        pick("Least gain", seeds, -gains, "the edit helps least, or harms most"),
    ]
    picks.insert(0 if tested.confirmed else 1, clearest(trial, gains, "the edit helps most"))
    focus = {str(own["label"]): () for own in rung.edits if "channel" in own}
    return [Replays("Before and after", trial, shown, picks, focus=focus, criterion=goal.criterion)]


def _budget(asked: int | None, history: History, usual: int) -> int:
    length = float(history.lengths.mean())
    fewest = int(round(FEWEST_EPISODES * length + 50, -2))
    if asked is not None and asked < fewest:
        raise InputError(
            f"Episodes take about {length:,.0f} steps, so {option('budget').rstrip('=')} must be "
            f"at least {fewest:,} steps, not {asked:,}."
        )
    # An edit that mends an early failure makes episodes as long as they may be.
    longest = history.trial.env.max_steps if history.failed.any() else length
    return asked or max(fewest, min(usual, int(round(MOST_EPISODES * (length + longest) / 2, -3))))


def repair(
    policy: PolicySource,
    *,
    aim: str | None = None,
    hold: str | Sequence[str] = (),
    teacher: PolicySource = None,
    failure: FailureSource = None,
    budget: int | None = None,
    changes: ChangesSource = None,
    other_env: EnvSource = None,
    other_env_kwargs: Mapping[str, Any] | None = None,
    other_wrappers: Sequence[str | Wrap] | None = None,
    **options: Unpack[TrialOptions],
) -> RepairResult:
    """Find the smallest edit that makes a policy better, and confirm it on fresh seeds.

    If it is interrupted, the same call carries its search on.

    Args:
        policy: Whatever `evaluate` takes.
        aim: `failures`, or a readout, with `:higher` or `:lower` if its direction is not known. By
            default the one that is judged on, such as the return.
        hold: Others, written likewise, that must not get worse by more than 2% of their mean
            plus a tenth of their deviation between episodes.
        teacher: A better agent, such as an earlier checkpoint. Where `diff` finds that it should
            take over, the policy's network is trained to act as it does.
        failure: As for `failures`.
        budget: The most simulator steps to run. By default up to 1,400,000.
        changes: To mend it for a range of them, as `stress` names them: `mass=1:1.4`.
        other_env: To mend it for a second place, as `diff` takes that.
        other_env_kwargs: Likewise.
        other_wrappers: Likewise.
        **options: The environment, and the first seeds to confirm on, as for `Trial.of`.

    Example:
        >>> weak = lambda obs: int(obs[2] + 0.3 * obs[3] > 0.25)
        >>> repair(weak, env="CartPole-v1", max_steps=50, budget=20_000, seeds=16).repaired
        True
    """
    if options.get("observations") is not None:
        raise InputError(f"A repair needs {option('env')}: a recording shows no behaviour.")
    if budget is not None:
        check_count("The budget of steps", budget, FEWEST_EPISODES, MOST_STEPS)
    other: dict[str, Any] = {"other_env_kwargs": other_env_kwargs, "other_wrappers": other_wrappers}
    options = second_place(options, other_env=other_env, **other)
    sources = [policy] if teacher is None else [policy, teacher]
    trial, [agent, *teachers] = prepare_agents(sources, options)
    trial.require_interval()
    if teachers and not isinstance(agent, HookedMesaPolicy):
        info = agent.info
        raise InputError(f"A teacher trains one network, and {info.name} is a {info.format}.")
    aimed = Measure.of(aim or trial.judged_on, trial, "aim")
    holds = [Measure.of(each, trial, "hold") for each in (listed(hold) if hold else ())]
    trial, users = users_criterion(with_changes(trial, changes, is_masked(agent)), failure)
    is_quick = trial.env.stepping.is_known and trial.env.stepping.seconds < 1e-4
    usual = default_steps(agent, trial, STEPS_IF_QUICK if is_quick else USUAL_STEPS)
    unseen = seeds_from(FIRST_FIT_SEED, {*trial.seeds})
    searched = list(islice(unseen, MOST_WATCHED + TEACHING_SEEDS))
    first, spare = trial.on(searched[:FIRST_SEEDS]), searched[FIRST_SEEDS:MOST_WATCHED]
    history = history_of(agent, first, users, int(WATCHING_PORTION * (budget or usual)), spare)
    trial = history.trial.on(trial.seeds)
    goal, total = Goal.of(aimed, holds, history), _budget(budget, history, usual)
    identity = describe_policy(agent), trial.env.settings(), goal.unedited.tolist()
    journal = Journal(*identity, aimed, holds, total)
    with track(f"Looking for a repair, in up to {total:,} steps", total) as advance:
        simulator, rungs, tried = Simulator(trial, goal, advance, total), list[Rung](), 1
        simulator.count(int(history.lengths.sum() + history.lengths[:PILOT_SEEDS].sum()))
        portion = SEARCH_PORTION / (1 - WATCHING_PORTION)
        if teachers and isinstance(agent, HookedMesaPolicy):
            steps = int(portion * (total - simulator.steps))
            found = taught(agent, teachers[0], simulator, searched[MOST_WATCHED:], steps)
            if isinstance(found, str):
                instead = "Small edits were tried instead."
                trial.notes.append(f"Nothing was distilled, since {found}. {instead}")
            else:
                rungs = [found]
        if not rungs:
            with one_thread():
                steps = max(1, int(portion * (total - simulator.steps)))
                search = Search(history, simulator, journal, steps)
                rungs = [_rung(edit, search, goal) for edit in search.ladder()]
            tried = len(search.race.scores) + len(search.race.failed) - 1
            if search.carried_on:
                trial.notes.append("The search carried on from one that was interrupted.")
        taken = {*trial.seeds, *range(FIRST_FIT_SEED, searched[-1] + MOST_FRESH)}
        fresh = [*trial.seeds, *islice(seeds_from(max(trial.seeds) + 1, taken), MOST_FRESH)]
        rungs = [_finished(rung, agent, trial.sample) for rung in rungs]
        tested = confirm(agent, rungs, simulator, fresh) if rungs else []
    journal.close()
    chosen = simplest_enough(tested)
    shown = chosen or next((each for each in tested[::-1] if each.failed_on is None), None)
    run = describe_run([agent, *teachers], trial, budget=total, search_seed_start=searched[0])
    replays = _replays(agent, shown, trial) if shown else []
    untested = [rung.words for rung in rungs if all(rung is not e.candidate for e in tested)]
    spent = tried, simulator.steps, total
    return RepairResult(run, agent, goal, tested, chosen, *spent, replays, untested)
