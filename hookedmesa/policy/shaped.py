"""A policy that knows its sites, or learns them from the first observation that it is given."""

from collections.abc import Mapping
from contextlib import suppress

from jaxtyping import Float
from torch import Tensor

from hookedmesa.errors import InputError, option
from hookedmesa.policy import sites as named
from hookedmesa.policy.actor import Actor
from hookedmesa.policy.discovery import (
    CannotRunError,
    Shapes,
    discover,
    guessed_shape,
    likely_sites,
)
from hookedmesa.policy.encoder import Array, DictEncoder, as_tensor, parts_of
from hookedmesa.policy.hook_point import HookPoint, select
from hookedmesa.policy.hookable import Hookable
from hookedmesa.policy.layers import is_mlp
from hookedmesa.policy.sites import Site
from hookedmesa.policy.trees import Rows

Observation = Array | Mapping[str, Array]


class ShapedActor(Actor, Hookable):
    _sites: dict[str, Site] | None = None
    # False until an observation's shape is certain, even if a guess has already given sites.
    _settled: bool = False

    def _first_look(self) -> None:
        self.hook_dict = {}
        declared = {key: part.shape for key, part in parts_of(self.encoder).items()}
        if None not in declared.values():
            return self.settle({key: shape or () for key, shape in declared.items()})
        guess = None if isinstance(self.encoder, DictEncoder) else guessed_shape(self.net)
        if guess is not None and is_mlp(self.net):
            return self.settle({"": guess})
        for statistic in () if isinstance(self.encoder, DictEncoder) else self.encoder.buffers():
            if statistic.ndim:
                guess = tuple(statistic.shape) if statistic.ndim == 1 else None
        with suppress(CannotRunError):
            if guess is not None:
                return self._adopt(discover(self, {"": guess}))
        names = [named.OBSERVATION, named.NORMALIZED, *[named.MEMORY] * self.has_memory]
        names += [*likely_sites(self.net), named.ACTION, *[named.VALUE] * (self.critic is not None)]
        self.hook_dict = {name: HookPoint(name) for name in names}
        return None

    def settle(self, shapes: Shapes) -> None:
        """Learn the sites from one observation's shape by key, unless they are known already."""
        if self._settled:
            return
        guessed = {"": self.sites[named.OBSERVATION].shape} if self._sites else None
        if shapes != guessed:
            self._adopt(discover(self, shapes))
        self._settled = True

    def _adopt(self, sites: dict[str, Site]) -> None:
        earlier = self.hook_dict
        for name, point in earlier.items():
            if point.attachments:
                select(sites, name)
        self._sites, depth = sites, 0
        self.hook_dict = {name: earlier.get(name) or HookPoint(name) for name in sites}
        for name in self.wiring.sites:
            self.hook_dict[name].depth = depth
            depth += name in self.wiring.hidden

    @property
    def sites(self) -> dict[str, Site]:
        """Every site by its name, in the order of the forward pass."""
        if self._sites is None:
            raise InputError(
                f"The sites of {self.info.name} depend on the shape of its observations. Pass "
                f"{option('env')} or wrap it with obs_shape=, or run it once first."
            )
        return self._sites

    @property
    def knows_sites(self) -> bool:
        return self._sites is not None

    def site(self, name: str) -> Site:
        """The site of that name, with its shape."""
        return self.sites[select(self.sites, name)[0]]

    def width(self, site: str) -> int:
        """How many units a site has. Those of a convolution are its channels."""
        return self.site(site).units

    @property
    def outputs(self) -> int:
        """How many numbers the network gives the head."""
        return [site for name, site in self.sites.items() if name in self.wiring.sites][-1].size

    @property
    def hidden_layers(self) -> list[str]:
        """The sites of the actor's hidden activations."""
        return [name for name in self.sites if name in self.wiring.hidden]

    @property
    def layer_names(self) -> dict[str, list[str]]:
        return {"pre": self.wiring.pre, "post": self.wiring.hidden}

    @property
    def obs_mean(self) -> Float[Tensor, "..."]:
        return self._statistics()[0]

    @property
    def obs_std(self) -> Float[Tensor, "..."]:
        return self._statistics()[1]

    def _statistics(self) -> tuple[Tensor, Tensor]:
        if isinstance(self.encoder, DictEncoder):
            raise InputError("Each key has its own statistics, in policy.encoder.parts.")
        self.site(named.OBSERVATION)
        mean, std = self.encoder.statistics()
        return mean.to(self.device), std.to(self.device)

    def as_rows(self, obs: Rows) -> Rows:
        """A batch from an environment that this policy fits, in the network's own layout."""
        encoder = self._modules["encoder"]
        if isinstance(obs, Tensor):
            return encoder.as_rows(obs)  # type: ignore[union-attr,operator,no-any-return]
        return {key: part.as_rows(obs[key]) for key, part in parts_of(self.encoder).items()}

    def _tensors(self, obs: Observation) -> dict[str, Tensor]:
        if not isinstance(obs, Mapping):
            return {"": as_tensor(obs).to(self.device)}
        # Text, such as MiniGrid's mission, is no input to a network.
        keys = [key for key, part in obs.items() if not isinstance(part, str)]
        if self._settled:
            keys = list(parts_of(self.encoder))
        if missing := [key for key in keys if key not in obs]:
            wanted = f"a dict with {', '.join(keys)}" if missing != [""] else "an array, not a dict"
            raise InputError(f"The policy takes {wanted}.")
        return {key: as_tensor(obs[key]).to(self.device) for key in keys}

    def _settle_on(self, given: Mapping[str, Tensor]) -> None:
        """Read it as a batch if the network takes that, and else as one observation."""
        failures = []
        shapes = [tuple(part.shape) for part in given.values()]
        is_batch = len({shape[:1] for shape in shapes}) == 1 and max(map(len, shapes)) > 1
        for skipped in (1, 0) if is_batch else (0, 1):
            try:
                return self.settle(dict(zip(given, (s[skipped:] for s in shapes), strict=True)))
            except CannotRunError as error:
                failures.append(error)
        if self._sites is None:
            raise failures[0]
        return None

    def split_batch(self, obs: Observation) -> tuple[Rows, tuple[int, ...]]:
        """Anything that a user passes as observations, as rows, and the axes that came in front."""
        given = self._tensors(obs)
        if not self._settled:
            self._settle_on(given)
        parts, rows, fronts = parts_of(self.encoder), {}, set()
        if "" in given and "" not in parts:
            raise InputError(f"The policy takes a dict with {', '.join(parts)}.")
        for key, part in parts.items():
            shape = given[key].shape
            front = part.leading_axes(tuple(shape))
            if front is None:
                takes = " × ".join(map(str, part.shape or ()))
                raise InputError(
                    f"The policy takes {key or 'observations'} of {takes} values, but got shape "
                    f"{tuple(shape)}."
                )
            flat = given[key] if len(front) == 1 else given[key].reshape(-1, *shape[len(front) :])
            rows[key] = part.as_rows(flat)
            fronts.add(front)
        if len(fronts) > 1:
            raise InputError("The keys of the observation have different batch sizes.")
        return rows.get("", rows), fronts.pop()
