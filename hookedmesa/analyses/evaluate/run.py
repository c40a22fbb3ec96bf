"""`evaluate`: how does a policy behave?"""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from hookedmesa.analyses import preparation
from hookedmesa.envs.resolve import EnvSource, resolve_environment
from hookedmesa.episodes.record import Readouts
from hookedmesa.episodes.rollout import rollout
from hookedmesa.formats.sources import PolicySource, load_agent
from hookedmesa.interventions.edit_sweep import run_unedited
from hookedmesa.mesa.field.controllers import Controller
from hookedmesa.reports.result import Result
from hookedmesa.stats.bootstrap import mean_with_interval


@dataclass(repr=False)
class Evaluation(Result):
    kind = "eval"
    run: dict[str, Any]
    seeds: list[int]
    readouts: Readouts

    @property
    def means(self) -> pd.DataFrame:
        rows = [(name, *mean_with_interval(values)) for name, values in self.readouts.items()]
        return pd.DataFrame(rows, columns=["readout", "mean", "mean_low", "mean_high"])

    def tables(self) -> dict[str, pd.DataFrame]:
        episodes = pd.DataFrame({"seed": self.seeds} | self.readouts)
        return {"episodes.csv": episodes, "means.csv": self.means}

    def findings(self) -> dict[str, Any]:
        return {"seeds": self.seeds, "readouts": self.readouts, "means": self.means}


def evaluate(
    policy: PolicySource,
    *,
    env: EnvSource = None,
    seeds: int | None = None,
    seed_start: int | None = None,
    device: str = "cpu",
) -> Evaluation:
    """Run a policy, or the `oracle` or `hand-coded` controller, and give each seed's readouts."""
    agent, environment = load_agent(policy), resolve_environment(env)
    slate = environment.slate(seeds, seed_start)
    if isinstance(agent, Controller):
        readouts = rollout(agent, slate, env=environment).readouts
    else:
        environment.check_fits(agent)
        readouts = run_unedited(preparation.ready_policy(agent, device), environment, slate)
    return Evaluation(
        preparation.describe_run([agent], environment, slate, device=device), slate, readouts
    )
