"""Working out what a network takes, and so all of a policy's sites."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor, nn

from hookedmesa.errors import InputError, option, unknown_name
from hookedmesa.policy import sites as named
from hookedmesa.policy.actor import Actor
from hookedmesa.policy.dataflow import taped, upstream
from hookedmesa.policy.distributions import Categorical, EpsilonGreedy, Gaussian
from hookedmesa.policy.encoder import Array, DictEncoder, ObservationEncoder, as_tensor, parts_of
from hookedmesa.policy.hooks import Hookable, HookPoint, select
from hookedmesa.policy.layers import RECURRENT, is_chain, is_mlp, is_weighted, positions
from hookedmesa.policy.sites import Site, image_unit_axis
from hookedmesa.policy.tracing import ACTOR, CRITIC, ROWS, trace
from hookedmesa.policy.trees import Rows, Tree
from hookedmesa.policy.wiring import Forward, Wiring, keeping

# One observation's shape by key, as `parts_of` keys an encoder's parts.
Shapes = Mapping[str, tuple[int, ...]]
Observation = Array | Mapping[str, Array]


class CannotRunError(InputError):
    """The network fails on observations of some shape, and may take another."""


def _guessed_shape(actor: Actor) -> tuple[int, ...] | None:
    """The width of the statistics or of the first weighted layer, if they are on vectors."""
    if isinstance(actor.encoder, DictEncoder):
        return None
    given = [tuple(statistic.shape) for statistic in actor.encoder.buffers() if statistic.ndim]
    if given and not is_mlp(actor.net):
        return given[-1] if len(given[-1]) == 1 else None
    first = next(filter(is_weighted, actor.net.modules()), None)
    if isinstance(first, nn.Linear):
        return (first.in_features,)
    return (first.input_size,) if isinstance(first, RECURRENT) else None


def _likely_sites(actor: Actor) -> list[str]:
    """The names that hooks may use before the first observation has shown the real ones."""
    names = [named.OBSERVATION, named.NORMALIZED]
    for name, root in positions(actor.net) if is_chain(actor.net) else [("net", actor.net)]:
        for path, _ in [] if root is None else list(root.named_modules())[1:]:
            names += [f"{name}.{path}.input", f"{name}.{path}"]
        names.append(name)
    parts = {named.ACTION: actor.head, named.MEMORY: actor.memory, named.VALUE: actor.critic}
    return names + [name for name, part in parts.items() if part is not None]


def _examples(actor: Actor) -> Iterator[tuple[Rows, set[str]]]:
    """Inputs for the network to try, each with the keys that it holds as whole numbers."""
    random, parts = torch.Generator().manual_seed(0), parts_of(actor.encoder)

    def drawn(draw: Callable[..., Tensor], whole: set[str]) -> tuple[Rows, set[str]]:
        rows = {}
        for key, part in parts.items():
            values = draw(ROWS, *part.input_shape, generator=random)
            rows[key] = (values > 0.5).long() if key in whole else values.to(actor.dtype)
        rows = {key: values.to(actor.device) for key, values in rows.items()}
        return rows if isinstance(actor.encoder, DictEncoder) else rows[""], whole

    yield drawn(torch.randn, set())
    if any(isinstance(module, nn.Embedding) for module in actor.net.modules()):
        yield drawn(torch.rand, set())
        raw = {key for key, part in parts.items() if str(part) == "none"}
        for whole in [{key} for key in sorted(raw)] + ([raw] if len(raw) > 1 else []):
            yield drawn(torch.rand, whole)


def _trace_actor(actor: Actor) -> Forward:
    """Set the actor's wiring, and give the pass that showed it."""
    failures, read = [], [site for branch in actor.branches() for site in branch.reads]
    parts = parts_of(actor.encoder)
    for example, whole in _examples(actor):
        run = Forward(actor.net, (example,), actor.memory)
        try:
            actor.wiring = trace(run, ACTOR, read, only_compared=actor.head.kind == "argmax")
        except InputError:
            raise
        # It is the user's own code, which may raise anything on input that it does not expect.
        except Exception as error:
            failures.append(error)
            continue
        for key, part in parts.items():
            part.keeps_integers = key in whole
        return run
    shapes = ", ".join(f"{key} {part.shape}".strip() for key, part in parts.items())
    recurrent = actor.memory is None and any(isinstance(m, RECURRENT) for m in actor.net.modules())
    hint = " A recurrent network takes (obs, state), and needs initial_state." if recurrent else ""
    cause = str(failures[0]).partition("\n")[0].rstrip(".")
    raise CannotRunError(
        f"The network cannot run on observations of shape {shapes}: {cause}.{hint}"
    ) from failures[0]


def _trace_critic(actor: Actor, example: Rows, known: list[str]) -> Wiring:
    critic, read = actor.critic, dict[str, Tree]()
    assert critic is not None
    for site in critic.reads:
        if site not in known and site != named.NORMALIZED:
            raise unknown_name("site for the critic to read", site, known)
    taps = keeping({}, critic.reads, read)
    with torch.no_grad():
        actor.run(example, taps, actor.first_memory(ROWS), start=named.NORMALIZED)
    try:
        wiring = trace(Forward(critic.net, tuple(critic.inputs(read)), critic.memory), CRITIC)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"The critic cannot run on {', '.join(critic.reads)}: {error}") from error
    if (outputs := list(wiring.sites.values())[-1].size) != 1:
        raise InputError(f"The critic gives {outputs} numbers for each observation, not one.")
    return wiring


def _set_shapes(actor: Actor, shapes: Shapes) -> None:
    if "" in shapes and isinstance(actor.encoder, DictEncoder):
        raise InputError(f"The policy takes a dict with {', '.join(actor.encoder.names)}.")
    if "" not in shapes:
        known = parts_of(actor.encoder)
        if "" in known and str(known[""]) != "none":
            raise InputError("For dict observations, give obs_mean and obs_std as dicts too.")
        if missing := set(known) - {"", *shapes}:
            raise InputError(f"The observation has no {missing.pop()!r}, which has statistics.")
        parts = {key: known.get(key) or ObservationEncoder() for key in shapes}
        actor.encoder = DictEncoder(parts).to(actor.device)
    for key, part in parts_of(actor.encoder).items():
        if part.categories is None:
            part.set_shape(shapes[key])


def _input_sites(actor: Actor) -> list[Site]:
    parts, alone = parts_of(actor.encoder).values(), not isinstance(actor.encoder, DictEncoder)
    raw = zip(actor.input_sites(named.OBSERVATION), (p.shape or () for p in parts), strict=True)
    ready = zip(actor.input_sites(named.NORMALIZED), (p.input_shape for p in parts), strict=True)
    return [
        Site(name, shape, kind, image_unit_axis(shape), cuts=alone)
        for kind, group in (("raw observation", raw), ("normaliser", ready))
        for name, shape in group
    ]


def _output_sites(actor: Actor, run: Forward) -> list[Site]:
    outputs = list(actor.wiring.sites.values())[-1].size
    actor.head.check_fits(outputs)
    distribution, found = actor.distribution, []
    misfits = isinstance(distribution, Gaussian) == actor.head.discrete
    if isinstance(distribution, EpsilonGreedy):
        misfits = actor.head.action_shape(outputs) != ()
    if distribution is not None and misfits:
        raise InputError(f"A {type(distribution).__name__} does not go with the head {actor.head}.")
    if isinstance(distribution, Gaussian):
        if distribution.log_std is not None and len(distribution.log_std) not in (1, outputs):
            raise InputError(f"log_std needs one value for each of the {outputs} actions.")
        found.append(Site(named.MEAN, (outputs,), "mean", cuts=True))
        found.append(Site(named.STD, (outputs,), "std"))
    elif distribution is not None:
        found.append(Site(named.LOGITS, (outputs,), "logits", cuts=True))
    if actor.head.kind == "binary":
        computed = (node for node in upstream(taped(run, actor.wiring)[1]) if not node.moves)
        if max(((n.index, n.operation) for n in computed), default=(0, ""))[1] == "sigmoid":
            raise InputError("A binary head reads logits. Leave out the network's last sigmoid.")
    if isinstance(distribution, Categorical) and actor.head.kind == "argmax":
        output, _ = run(actor.wiring, {})
        totals = output.sum(dim=1) / len(actor.head.sizes or [0])
        # A network that ends in a softmax gives probabilities, not logits.
        distribution.of_probabilities = bool(output.min() >= 0 and (totals - 1).abs().max() < 1e-5)
    return [*found, Site(named.ACTION, actor.head.action_shape(outputs), "head", cuts=True)]


def _all_sites(actor: Actor) -> dict[str, Site]:
    run = _trace_actor(actor)
    found = _input_sites(actor)
    if actor.memory is not None:
        found.append(Site(named.MEMORY, (len(actor.memory.initial),), "memory"))
    found += [*actor.wiring.sites.values(), *_output_sites(actor, run)]
    stages = [name for name, _ in positions(actor.net)] if actor.wiring.is_chain else []
    actor.stops = {named.OBSERVATION: 0, named.NORMALIZED: 0}
    actor.stops |= {name: index + 1 for index, name in enumerate(stages)}
    actor.stops[named.ACTION] = len(stages)
    if actor.critic is not None:
        actor.critic_wiring = _trace_critic(actor, run.inputs[0], [site.name for site in found])
        own = [*actor.critic_wiring.sites.values(), Site(named.VALUE, (), "value")]
        if actor.critic.memory is not None:
            own.insert(0, Site(named.CRITIC_MEMORY, (len(actor.critic.memory.initial),), "memory"))
        found += [replace(site, cuts=False, feeds_action=False) for site in own]
    return {site.name: site for site in found}


@torch.inference_mode(False)
def _discover(actor: Actor, shapes: Shapes) -> dict[str, Site]:
    """Set `actor` up for observations of these shapes, and give its sites in order.

    A network that does not take them as they are is tried on them flattened, and without
    their axis of length 1. If it takes none, `actor` is left as it was.
    """
    flat = {key: (math.prod(shape),) for key, shape in shapes.items()}
    bare = {key: () if shape == (1,) else shape for key, shape in shapes.items()}
    before, training, failures = actor.encoder, actor.training, []
    for form in [shapes, *(other for other in (flat, bare) if other != shapes)]:
        actor.encoder = copy.deepcopy(before)
        try:
            with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
                _set_shapes(actor.eval(), form)
                found = _all_sites(actor)
        except CannotRunError as error:
            failures.append(error)
            continue
        except BaseException:
            actor.encoder = before
            raise
        finally:
            actor.train(training)
        for key, part in parts_of(actor.encoder).items():
            if len(shapes[key]) > 1 and part.shape != shapes[key]:
                part.raw_shape = shapes[key]
        return found
    actor.encoder = before
    raise failures[0]


class ShapedActor(Actor, Hookable):
    _sites: dict[str, Site] | None = None
    # False until an observation's shape is certain, even if a guess has already given sites.
    _settled: bool = False

    def _first_look(self) -> None:
        self.hook_dict = {}
        declared = {key: part.shape for key, part in parts_of(self.encoder).items()}
        if None not in declared.values():
            return self.settle({key: shape or () for key, shape in declared.items()})
        guess = _guessed_shape(self)
        if guess is not None and is_mlp(self.net):
            return self.settle({"": guess})
        with suppress(CannotRunError):
            if guess is not None:
                return self._adopt(_discover(self, {"": guess}))
        self.hook_dict = {name: HookPoint(name) for name in _likely_sites(self)}
        return None

    def settle(self, shapes: Shapes) -> None:
        """Learn the sites from one observation's shape by key, unless they are known already."""
        if self._settled:
            return
        guessed = {"": self.sites[named.OBSERVATION].shape} if self._sites else None
        if shapes != guessed:
            self._adopt(_discover(self, shapes))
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

    def _settle_on(self, shapes: Shapes) -> None:
        """Read it as a batch if the network takes that, and else as one observation."""
        failures, given = [], shapes.values()
        is_batch = len({shape[:1] for shape in given}) == 1 and max(map(len, given)) > 1
        for skipped in (1, 0) if is_batch else (0, 1):
            try:
                return self.settle({key: shape[skipped:] for key, shape in shapes.items()})
            except CannotRunError as error:
                failures.append(error)
        if self._sites is None:
            raise failures[0]
        return None

    def split_batch(self, obs: Observation) -> tuple[Rows, tuple[int, ...]]:
        """Anything that a user passes as observations, as rows, and the axes that came in front."""
        given = obs if isinstance(obs, Mapping) else {"": obs}
        if not self._settled:
            # Text, such as MiniGrid's mission, is no input to a network.
            keys = [key for key, part in given.items() if not (key and isinstance(part, str))]
            self._settle_on({key: tuple(as_tensor(given[key]).shape) for key in keys})
        parts, rows, fronts = parts_of(self.encoder), {}, set()
        if not parts.keys() <= given.keys():
            wanted = "an array, not a dict" if "" in parts else f"a dict with {', '.join(parts)}"
            raise InputError(f"The policy takes {wanted}.")
        for key, part in parts.items():
            values = as_tensor(given[key]).to(self.device)
            shape = tuple(values.shape)
            front = part.leading_axes(shape)
            if front is None:
                takes = " × ".join(map(str, part.shape or ()))
                raise InputError(
                    f"The policy takes {key or 'observations'} of {takes} values, but got shape "
                    f"{shape}."
                )
            flat = values if len(front) == 1 else values.reshape(-1, *shape[len(front) :])
            rows[key] = part.as_rows(flat)
            fronts.add(front)
        if len(fronts) > 1:
            raise InputError("The keys of the observation have different batch sizes.")
        return rows.get("", rows), fronts.pop()
