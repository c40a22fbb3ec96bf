"""How two policies' activations differ at a layer, as each protocol sees it."""

from hookedmesa.analyses import preparation
from hookedmesa.analyses.pairs import Pair
from hookedmesa.envs.protocol import Environment
from hookedmesa.episodes.rollout import rollout
from hookedmesa.features.basis import Spread
from hookedmesa.policy.hooked_policy import HookedMesaPolicy


def live_difference(
    first: HookedMesaPolicy,
    second: HookedMesaPolicy,
    layer: str,
    env: Environment,
    seeds: list[int],
) -> Spread:
    """The second policy's layer less the first's, on the same states, visited by either."""
    obs = preparation.visited_observations([first, second], env, seeds)
    return Spread.of(
        preparation.activations(second, obs, layer) - preparation.activations(first, obs, layer)
    )


def replayed_difference(pair: Pair, layer: str, env: Environment, seeds: list[int]) -> Spread:
    """Collapsed less protected, each on its own path, at matched steps while both last."""
    first, second = (
        rollout(p, seeds, env=env, names_filter=layer) for p in (pair.protected, pair.collapsed)
    )
    steps = min(first.alive.shape[1], second.alive.shape[1])
    both = first.alive[:, :steps] & second.alive[:, :steps]
    return Spread.of(second.cache[layer][:, :steps][both] - first.cache[layer][:, :steps][both])
