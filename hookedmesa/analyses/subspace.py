"""Patching some directions of a layer, rank by rank, beside their controls.

They are principal components of the two policies' difference, or are learned by gradient.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from hookedmesa.analyses.directions import live_difference, spread_of
from hookedmesa.analyses.pairs import Pair
from hookedmesa.analyses.patch.run import Patch, matched_to, patch_live, patch_replayed, roles
from hookedmesa.directions.basis import Basis, Spread, learn_basis
from hookedmesa.envs.record import Readouts
from hookedmesa.episodes.rollout import record
from hookedmesa.episodes.states import States, activations, output_from, slopes, visited_states
from hookedmesa.episodes.trial import Trial
from hookedmesa.errors import InputError, check_count
from hookedmesa.interventions.edits import Replace, ReplaceSubspace
from hookedmesa.policy.heads import ActionHead, Outputs
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import Site
from hookedmesa.policy.variants import untrained_like
from hookedmesa.stats.patching import AUDITED, BREAK, Cell, Measurements

DEFAULT_RANKS = (1, 2, 3, 5, 10, 20)
MAX_RANKS = 64
PCA, WHOLE_LAYER, RANDOM, MEAN_DIFFERENCE = "pca", "whole layer", "random", "mean difference"
LEARNED, UNTRAINED, HEAD_ROWS = "learned", "untrained donor", "head rows"
METHODS = (PCA, LEARNED)
CONTROLS = (WHOLE_LAYER, RANDOM, MEAN_DIFFERENCE, UNTRAINED, HEAD_ROWS)
HEAD_SEEDS, HEAD_STATES = 4, 64
FIT_STATES, GRADIENT_BATCHES = 4096, 8
# A batch is smaller where it would hold more values than this at the widest site.
BATCH, BATCH_VALUES = 128, 2**18


def rows_of_head(policy: HookedMesaPolicy, site: str, states: States) -> Basis:
    """As many directions as there are outputs. For a Linear head, they span its weight's rows.

    They are found from gradients, so that any head has them.
    """
    rank = min(policy.outputs, policy.width(site))
    states = states[torch.linspace(0, len(states) - 1, max(HEAD_STATES, 2 * rank)).long()]
    rows = policy.site(site).by_unit(slopes(policy, states, site)).flatten(0, 1).double().cpu()
    return Basis.spanning(torch.linalg.svd(rows, full_matrices=False).Vh[:rank].T)


def head_rows(pair: Pair, site: str, fitting: Trial) -> list[Basis]:
    """The recipient's own, for a rescue and for a break."""
    states = visited_states(pair.sides, fitting.on(fitting.seeds[:HEAD_SEEDS]), sites=[site])
    return [rows_of_head(side, site, states) for side in pair.sides[::-1]]


def _mismatch(head: ActionHead, outputs: Outputs, wanted: Outputs) -> Float[Tensor, ""]:
    """`wanted` are the donor's actions, or its logits if they are discrete."""
    if not head.discrete:
        actions = head(outputs)
        if head.kind == "clip":
            # A clipped action has no gradient, however wrong it is.
            actions = outputs + (actions - outputs).detach()
        return functional.mse_loss(actions, wanted)
    if head.kind == "binary":
        return functional.binary_cross_entropy_with_logits(outputs, wanted.sigmoid())
    sizes = head.sizes or [outputs.shape[1]]
    groups = zip(outputs.split(sizes, dim=1), wanted.split(sizes, dim=1), strict=True)
    return torch.stack([functional.cross_entropy(a, b.softmax(dim=1)) for a, b in groups]).sum()


class _Side(NamedTuple):
    """One recipient on the fitting states: its site, its two sources', and its goal."""

    recipient: HookedMesaPolicy
    own: Tensor
    donated: Tensor
    untrained: Tensor
    wanted: Tensor


class Learner:
    """Fits one basis for both directions, a step at a time, on states that either policy visits.

    Its control takes the site from an `untrained` network, and still aims at the donor's actions.
    """

    def __init__(self, pair: Pair, site: str, protocol: str, fitting: Trial) -> None:
        self.site, self.protocol = pair.sides[0].site(site), protocol
        self.untrained: dict[str, HookedMesaPolicy] = {}
        for direction, recipient, donor in roles(*pair.sides):
            fresh = untrained_like(donor)
            matched = matched_to(fresh, recipient) if protocol == AUDITED else fresh
            self.untrained[direction] = matched
        followers = list(self.untrained.values())
        self.states = visited_states(pair.sides, fitting, FIT_STATES, [site], followers)
        values = {p: activations(p, self.states, site) for p in (*pair.sides, *followers)}
        self.sides = [
            _Side(
                recipient,
                values[recipient],
                values[donor].to(values[recipient]),
                values[self.untrained[direction]].to(values[recipient]),
                self._wanted(donor, values[donor]).to(values[recipient]),
            )
            for direction, recipient, donor in roles(*pair.sides)
        ]
        widest = max(each.size for each in pair.sides[0].sites.values())
        self.batch = max(16, min(BATCH, BATCH_VALUES // widest))

    @torch.no_grad()
    def _wanted(self, donor: HookedMesaPolicy, values: Tensor) -> Outputs:
        parts = list(self.states.parts(donor))
        blocks = zip(parts, values.split([len(part) for part in parts]), strict=True)
        outputs = torch.cat([output_from(donor, part, self.site.name, own) for part, own in blocks])
        return outputs if donor.head.discrete else donor.head.forward(outputs)

    def _rows(self, step: int) -> Int[Tensor, " row"]:
        random = torch.Generator().manual_seed(step)
        return torch.randint(len(self.states), (self.batch,), generator=random)

    def _loss(self, side: _Side, rows: Int[Tensor, " row"], value: Tensor) -> Float[Tensor, ""]:
        outputs = output_from(side.recipient, self.states[rows], self.site.name, value)
        return _mismatch(side.recipient.head, outputs, side.wanted[rows])

    @cached_property
    def _needed(self) -> Float[Tensor, "unit unit"]:
        """The principal directions of the unpatched recipients' gradients."""
        gradients: list[Tensor] = []
        with torch.enable_grad():
            for side, step in product(self.sides, range(GRADIENT_BATCHES)):
                rows = self._rows(step)
                value = side.own[rows].requires_grad_()
                loss = self._loss(side, rows, value)
                gradients += torch.autograd.grad(loss, value, materialize_grads=True)
        return spread_of(self.site, torch.cat(gradients)).principal_directions()

    def fit(self, rank: int, untrained: bool = False) -> Basis:
        """Its columns are in order of the variance of the difference along them."""
        changes = [(s.untrained if untrained else s.donated) - s.own for s in self.sides]
        # Over both directions, a mean difference counts as variance.
        spread, axis = spread_of(self.site, torch.cat(changes)), self.site.unit_axis

        def loss(directions: Tensor, step: int) -> Tensor:
            rows, losses = self._rows(step), []
            for side, change in zip(self.sides, changes, strict=True):
                columns = directions.to(change)
                kept = (change[rows].movedim(axis, -1) @ columns @ columns.T).movedim(-1, axis)
                losses.append(self._loss(side, rows, side.own[rows] + kept))
            return torch.stack(losses).sum()

        # From the components alone, a fit can stick on a large difference that nothing reads.
        starts = [Basis(each[:, :rank]) for each in (spread.principal_directions(), self._needed)]
        span = learn_basis(loss, starts).directions
        if rank:
            exact = span.double()
            within = Spread(spread.mean @ exact, exact.T @ spread.covariance @ exact)
            span = span @ within.principal_directions()
        return Basis(span, self.site.name, self.protocol)


class Candidate(NamedTuple):
    """No basis is the whole layer. `for_break` is given where the two recipients' bases differ."""

    kind: str
    basis: Basis | None
    for_break: Basis | None = None

    def towards(self, direction: str) -> Basis | None:
        return self.for_break if direction == BREAK and self.for_break else self.basis


@dataclass(frozen=True)
class Request:
    """The leading directions at each of `ranks`, and the `components` together.

    They are those of a `saved` basis, or else are found by `method`.
    """

    method: str
    saved: Basis | None
    ranks: Sequence[int] | None
    components: Sequence[int]

    def ranks_at(self, layer: str, width: int) -> list[int]:
        """It checks them against the layer, so that a mistake is refused before any episode."""
        available, limit, defaults = width, f"the width of {layer}", list(DEFAULT_RANKS)
        if self.saved is not None:
            self.saved.check_width(width, layer)
            available, limit = self.saved.rank, "the rank of the basis"
            defaults.append(available)
        usual = [] if self.components else [rank for rank in defaults if rank <= available]
        ranks = sorted(set(usual if self.ranks is None else self.ranks))
        check_count("The number of ranks", len(ranks) + bool(self.components), 1, MAX_RANKS)
        for name, numbers, lowest in (("rank", ranks, 0), ("component", self.components, 1)):
            if wrong := [number for number in numbers if not lowest <= number <= available]:
                allowed = f"from {lowest} to {available}, {limit}"
                raise InputError(f"A {name} must be {allowed}, not {wrong[0]}.")
        return ranks


class Subspaces(NamedTuple):
    """The whole layer comes first. `bases` are those to save, by name."""

    candidates: list[Candidate]
    runs: list[Measurements]
    spread: Spread
    bases: dict[str, Basis]


def replayed_difference(pair: Pair, site: Site, trial: Trial) -> Spread:
    """The second policy's less the first's, each on its own path, while both episodes last."""
    first, second = (record(side, trial, [site.name]) for side in pair.sides)
    steps = min(first.alive.shape[1], second.alive.shape[1])
    both = first.alive[:, :steps] & second.alive[:, :steps]
    before, after = (run.cache[site.name][:, :steps][both] for run in (first, second))
    return spread_of(site, after - before)


def patch_subspaces(
    pair: Pair,
    protocol: str,
    layer: str,
    request: Request,
    trials: tuple[Trial, Trial],
    unpatched: Measurements,
    last: str | None,
) -> Subspaces:
    """`trials` are the one that scores and the one that fits. The audited protocol has a live
    donor, and needs a pair with matched units; any other replays the donor. `last` is the last
    hidden layer through which everything passes, if there is one."""
    (trial, fitting), first = trials, pair.sides[0]
    site, ranks = first.site(layer), request.ranks_at(layer, first.width(layer))
    if protocol == AUDITED:
        spread = live_difference(*pair.sides, site, fitting)
    else:
        spread = replayed_difference(pair, site, fitting)
    if request.method == LEARNED:
        learner = Learner(pair, layer, protocol, fitting)
        fitted = {f"{protocol}-rank-{rank}": learner.fit(rank) for rank in ranks}
        chosen = [Candidate(LEARNED, basis) for basis in fitted.values()]
        bases = {protocol: fitted[f"{protocol}-rank-{ranks[-1]}"]} | fitted
    else:
        directions = request.saved or Basis(spread.principal_directions(), layer, protocol)
        kind = PCA if request.saved is None else "saved basis"
        chosen = [Candidate(kind, directions.columns(range(rank))) for rank in ranks]
        if numbers := sorted(set(request.components)):
            label = f"components {' '.join(map(str, numbers))}"
            chosen.append(Candidate(label, directions.columns([n - 1 for n in numbers])))
        bases = {protocol: directions.columns(range(max([*ranks, *numbers])))}
    candidates = [Candidate(WHOLE_LAYER, None), *chosen]
    for rank in dict.fromkeys(each.basis.rank for each in chosen if each.basis is not None):
        candidates.append(Candidate(RANDOM, Basis.random(site.units, rank)))
    if spread.mean.any():
        candidates.append(Candidate(MEAN_DIFFERENCE, Basis.spanning(spread.mean)))

    # The audit asks less of an earlier layer's actions once the last one's have transferred.
    final = dict[Cell, Readouts]()
    for direction, recipient, donor in roles(*pair.sides):
        if protocol == AUDITED and last and layer != last:
            [whole] = patch_live(recipient, donor, [(last, Replace())], trial, "Patching", donor)
            final[Cell(protocol, last, direction)] = whole

    def measure(some: list[Candidate], sources: dict[str, HookedMesaPolicy]) -> list[Measurements]:
        """`sources`, by direction, give in the donors' place."""
        cells: list[dict[Cell, Readouts]] = [{} for _ in some]
        for direction, recipient, donor in roles(*pair.sides):
            source = sources.get(direction, donor)
            patches: list[Patch] = [
                (layer, Replace() if basis is None else ReplaceSubspace(basis.to(trial.device)))
                for basis in (each.towards(direction) for each in some)
            ]
            if protocol == AUDITED:
                runs = patch_live(recipient, donor, patches, trial, "Patching subspaces", source)
            else:
                runs = patch_replayed(recipient, source, patches, trial)[1]
            for own, readouts in zip(cells, runs, strict=True):
                own[Cell(protocol, layer, direction)] = readouts
        return [replace(unpatched, patched=own | final) for own in cells]

    runs = measure(candidates, {})
    if request.method == LEARNED:
        controls = [Candidate(UNTRAINED, learner.fit(rank, untrained=True)) for rank in ranks]
        candidates += controls
        runs += measure(controls, learner.untrained)
    if last and layer in (last, *first.hidden_layers[-1:]):
        candidates.append(Candidate(HEAD_ROWS, *head_rows(pair, layer, fitting)))
        runs += measure(candidates[-1:], {})
    return Subspaces(candidates, runs, spread, bases)
