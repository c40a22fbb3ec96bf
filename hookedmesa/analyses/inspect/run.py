"""`inspect`: what was understood of a policy?"""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from hookedmesa.analyses.preparation import describe_policy
from hookedmesa.formats.sources import PolicySource, load_policy
from hookedmesa.reports.result import Result


@dataclass(repr=False)
class Inspection(Result):
    kind = "inspect"
    run: dict[str, Any]
    facts: dict[str, Any]
    hook_points: pd.DataFrame

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"hook-points.csv": self.hook_points}

    def findings(self) -> dict[str, Any]:
        return self.facts | {"hook_points": list(self.hook_points["hook_point"])}


def inspect(policy: PolicySource) -> Inspection:
    """A policy's format, layers, hook points, normaliser and head."""
    loaded = load_policy(policy)
    modules = {"input.obs": "raw observation", "input.normalized": "normaliser", "action": "head"}
    rows = [
        {
            "hook_point": name,
            "module": modules.get(name, "Sequential" if module is None else type(module).__name__),
            "width": loaded.width(name),
            "parameters": sum(p.numel() for p in module.parameters()) if module else 0,
            "hidden_layer": name in loaded.hidden_layers,
        }
        for name, module in loaded.stages()
    ]
    described = describe_policy(loaded)
    facts = {name: described[name] for name in ("name", "format", "source", "sha256", "normalizer")}
    facts |= {"head": str(loaded.head), "parameters": sum(p.numel() for p in loaded.parameters())}
    run = {"policies": [described], "settings": {}, "notes": list(loaded.info.notes)}
    return Inspection(run, facts, pd.DataFrame(rows))
