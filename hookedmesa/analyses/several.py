"""One analysis on several policies, from each one's own result."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import pandas as pd

from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run

Own = TypeVar("Own", bound=Result)


def by_name(results: Sequence[Own]) -> dict[str, Own]:
    names = Run(tuple(each.run.policies[0] for each in results)).names
    return dict(zip(names, results, strict=True))


def by_policy(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """One table, with a first column for the policy."""
    return pd.concat(tables, names=["policy"]).reset_index(0).reset_index(drop=True)


def joined_runs(results: Sequence[Result]) -> Run:
    """The policies come first, in order, even if one repeats. Settings are those that all share."""
    run, own = Run.joined(each.run for each in results), [each.run.policies[0] for each in results]
    shared = {k: v for k, v in run.settings.items() if all(r.run.settings[k] == v for r in results)}
    others = [policy for policy in run.policies if policy not in own]
    return replace(run, policies=(*own, *others), settings=shared)
