"""The state dict of a Sequential, or of a class whose layers can run in only one order."""

import re

from hookedmesa.errors import option
from hookedmesa.formats.frameworks.checkpoint import Checkpoint
from hookedmesa.formats.frameworks.contents import is_network, named_values
from hookedmesa.formats.frameworks.named_layers import chain_of
from hookedmesa.formats.layers import UnknownLayoutError, take
from hookedmesa.policy.distributions import Categorical, Gaussian
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.hooked_policy import HookedMesaPolicy

_LOG_STD = r"(\w+\.)*(\w+_)?log_?std(_param(eter)?)?"


def _head(file: Checkpoint) -> ActionHead:
    """A class does what it likes with its last layer. A bare Sequential has no code to do so."""
    if file.options.head or file.entry or file.has(r"\D"):
        return file.any_head()
    file.notes.append(
        f"The last Linear's output is the action. {option('head', 'NAME')} adds tanh, clip or "
        "argmax, which have no weights to show them."
    )
    return ActionHead()


def read(file: Checkpoint) -> HookedMesaPolicy:
    if not file.state:
        names = ", ".join(name for name, value in file.saved.items() if is_network(value))
        raise UnknownLayoutError(f"it holds several networks ({names}), and any of them may act.")
    named = [value for name, value in named_values(file.saved) if name == "activation"]
    activation = file.activation(named[0] if named and isinstance(named[0], str) else None)
    spreads = [file.state.pop(key) for key in list(file.state) if re.fullmatch(_LOG_STD, key)]
    head = _head(file)
    chain = chain_of(take(file.state, ""), activation)
    # With tanh, the file does not say whether noise comes before it or after.
    noisy = len(spreads) == 1 and head.kind in ("identity", "clip")
    # Outputs may be Q-values, whose softmax is not how the agent explored.
    has_logits = head.discrete and chain.critic is not None
    distribution = Gaussian(spreads[0]) if noisy else Categorical() if has_logits else None
    return file.policy(
        chain.trunk, [chain.output], head, file.normalizer(), chain.critic, distribution
    )
