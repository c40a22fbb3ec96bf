"""The kinds of `when` that a file can hold, as layers on the raw observation."""

from copy import deepcopy

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from hookedmesa.analyses.failures.monitor import Monitor
from hookedmesa.analyses.rules import Clause, Where
from hookedmesa.analyses.signals import Signals
from hookedmesa.errors import InputError
from hookedmesa.policy.encoder import Encoder, ObservationEncoder, parts_of
from hookedmesa.policy.layers import positions
from hookedmesa.policy.trees import Rows

# By key. A plain array has the key "", and discrete channels come as one-hot codes.
Observed = dict[str, Tensor]
Column = Float[Tensor, "row 1"]


def check_condition(when: object, refusal: str) -> None:
    if isinstance(when, Where):
        for column in sorted(when.rule.columns):
            if column > when.signals.step_column:
                raise InputError(
                    f"{refusal} acts by a rule on {when.signals.labels[column]}. A file sees only "
                    "the observation's channels and the number of the step."
                )
    elif isinstance(when, Monitor):
        if when.policy is not None and when.site not in when.policy.stops:
            raise InputError(
                f"{refusal} acts on a monitor of {when.site}, which is no layer of a plain "
                "Sequential. Only such a layer, or the observation, can be read for a `when`."
            )
    elif when is not None:
        raise InputError(
            f"{refusal} acts at some steps, which a function chooses. A file holds no code: only "
            "a monitor, or a rule on the observation's channels and the number of the step."
        )


def condition_words(when: object) -> str:
    if isinstance(when, Where):
        return f" {'where' if when.inside else 'except where'} {when.rule.words(when.signals)}"
    return "" if when is None else " while the monitor's alarm is up"


def place_of(clause: Clause, signals: Signals) -> tuple[str, int] | None:
    """Its key, and its channel within that. None for the step's number."""
    if clause.column == signals.step_column:
        return None
    key = signals.keys[clause.column]
    return key, clause.column - signals.keys.index(key)


def least_not_below(clause: Clause) -> float:
    """The float32 threshold that divides float32 readings just as the clause's own does."""
    nearest = np.float32(clause.threshold)
    is_under = float(nearest) < clause.threshold
    return float(np.nextafter(nearest, np.float32(np.inf)) if is_under else nearest)


def shapes_read(when: object) -> dict[str, tuple[int, ...]]:
    if isinstance(when, Where):
        places = filter(None, (place_of(each, when.signals) for each in when.rule.clauses))
        return {key: (when.signals.keys.count(key),) for key, _ in places}
    return dict(when.shapes) if isinstance(when, Monitor) and when.policy is None else {}


def counts_steps(when: object) -> bool:
    return isinstance(when, Where) and when.signals.step_column in when.rule.columns


def _channels(values: Float[Tensor, "row ..."], part: ObservationEncoder) -> Tensor:
    """Flat, and in the environment's own numbers."""
    if part.categories is None:
        return values.flatten(1) if values.ndim > 1 else values[:, None]
    codes = values.split(part.categories, dim=1)
    numbers = torch.cat([(hot * torch.arange(hot.shape[1])).sum(1, True) for hot in codes], dim=1)
    return numbers if part.first is None else numbers + part.first


class Encoding(nn.Module):
    """One network's normaliser, on observations that several share."""

    def __init__(self, encoder: Encoder, dtype: torch.dtype) -> None:
        super().__init__()
        self.keys, self.dtype = list(parts_of(encoder)), dtype
        self.parts = nn.ModuleList(
            ObservationEncoder(part.input_shape, part.mean, part.std, part.clip)
            if part.categories
            else part
            for part in parts_of(encoder).values()
        )

    def forward(self, obs: Observed) -> Rows:
        inputs: Observed = {}
        for key, part in zip(self.keys, self.parts, strict=True):
            assert isinstance(part, ObservationEncoder)
            inputs[key] = part(part.raw(part.as_rows(obs[key].clone()), self.dtype), self.dtype)
        return inputs.get("", inputs)


class RuleHolds(nn.Module):
    """1 where it does, and 0 elsewhere."""

    def __init__(self, when: Where, parts: dict[str, ObservationEncoder]) -> None:
        super().__init__()
        self.inside, self.parts = when.inside, parts
        self.clauses = [(each, place_of(each, when.signals)) for each in when.rule.clauses]

    def forward(self, obs: Observed, step: list[Column]) -> Column:
        sides = []
        for clause, place in self.clauses:
            if place is None:
                values = step[0]
            else:
                values = _channels(obs[place[0]], self.parts[place[0]]).narrow(1, place[1], 1)
            below = (values < least_not_below(clause)).float()
            sides.append(below if clause.below else 1 - below)
        holds = sides[0] * sides[-1]
        return holds if self.inside else 1 - holds


class AlarmIsUp(nn.Module):
    """1 where it is, and 0 elsewhere."""

    def __init__(
        self, monitor: Monitor, parts: dict[str, ObservationEncoder], dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.keys, self.parts, self.site = list(monitor.shapes), parts, None
        if (policy := monitor.policy) is not None and monitor.site is not None:
            layers = positions(policy.net)[: policy.stops[monitor.site]]
            self.encoding, self.site = Encoding(policy.encoder, dtype), policy.site(monitor.site)
            self.layers = nn.Sequential(*(layer for _, layer in layers if layer is not None))
        self.risk = deepcopy(monitor.net).to(dtype)

    def forward(self, obs: Observed, step: list[Column]) -> Column:
        if self.site is None:
            features = torch.cat([_channels(obs[key], self.parts[key]) for key in self.keys], dim=1)
        else:
            features = self.site.unit_means(self.layers(self.encoding(obs)))
        # Written so that NaN sets it off.
        return 1 - (self.risk(features) <= 0).float()  # type: ignore[no-any-return]
