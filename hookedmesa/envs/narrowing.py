"""Running a policy on a wider observation than its own, so that two policies share episodes.

A frame stack and a time feature only add values. The environment gives all that any policy needs,
and each takes its own part.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from hookedmesa.envs.recipe import Recipe
from hookedmesa.envs.wrappers.observations import TimeFeature
from hookedmesa.policy.encoder import ObservationEncoder
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import OBSERVATION


class PartEncoder(ObservationEncoder):
    """Gives some of an observation's values to a policy's own encoder."""

    columns: Int[Tensor, " column"]

    def __init__(self, own: ObservationEncoder, columns: Sequence[int], width: int) -> None:
        super().__init__()
        self.own, self.precise, self.shape = own, own.precise, (width,)
        self.register_buffer("columns", torch.tensor(columns), persistent=False)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.own.input_shape

    def forward(
        self, obs: Shaped[Tensor, "row ..."], dtype: torch.dtype
    ) -> Shaped[Tensor, "row part"]:
        return self.own.forward(obs[..., self.columns], dtype)

    def statistics(self) -> tuple[Float[Tensor, "..."], Float[Tensor, "..."]]:
        return self.own.statistics()

    def __str__(self) -> str:
        return str(self.own)


def _is_timed(recipe: Recipe) -> bool:
    return bool(recipe.wrappers) and recipe.wrappers[-1].wrap is TimeFeature


def widest(recipes: Sequence[Recipe]) -> Recipe:
    """The first, with the time feature and the deepest stack that any of them has."""
    first = recipes[0]
    timers = [recipe.wrappers[-1] for recipe in recipes if _is_timed(recipe)]
    wrappers = first.wrappers if _is_timed(first) else (*first.wrappers, *timers[:1])
    return replace(first, wrappers=wrappers, frame_stack=max(r.frame_stack for r in recipes))


def columns_of(own: Recipe, shared: Recipe, shape: tuple[int, ...] | None) -> list[int] | None:
    """Where `own`'s observation lies in `shared`'s, which has this shape. None if it does not."""
    if shape is None or len(shape) != 1 or widest([own, shared]) != shared:
        return None
    frame = shape[0] // shared.frame_stack
    kept = frame - (_is_timed(shared) and not _is_timed(own))
    newest = range(shared.frame_stack - own.frame_stack, shared.frame_stack)
    return [index * frame + column for index in newest for column in range(kept)]


def narrowed(policy: HookedMesaPolicy, columns: list[int], width: int) -> HookedMesaPolicy | None:
    """`policy` as one that takes `width` values. None unless it takes as many as `columns`."""
    own = policy.encoder
    if isinstance(own, PartEncoder) and own.shape == (width,):
        return policy
    if not isinstance(own, ObservationEncoder) or own.shape != (len(columns),):
        return None
    site = replace(policy.site(OBSERVATION), shape=(width,))
    return policy.variant(
        encoder=PartEncoder(own, columns, width).to(policy.device),
        info=replace(policy.info, observation_space=None),
        _sites=policy.sites | {OBSERVATION: site},
    )
