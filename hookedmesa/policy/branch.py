"""Networks beside the actor: its critic, and the spread of its actions."""

from collections.abc import Mapping, Sequence

from torch import nn

from hookedmesa.policy.sites import NORMALIZED
from hookedmesa.policy.trees import Tree
from hookedmesa.policy.wiring import InitialState, Memory


class Branch(nn.Module):
    """A network that reads sites of the actor's forward pass, as they are after any hooks.

    Args:
        net: Called with the value of each site in `reads`.
        reads: By default the normalised observation. A head on a shared trunk reads that
            trunk's last site, and a Q-function reads `action` too.
        initial_state: For a critic with a memory of its own, called as `net(*values, state)`.

    Example:
        >>> value_head = Branch(nn.Linear(64, 1), reads="net.3")
    """

    def __init__(
        self,
        net: nn.Module,
        reads: str | Sequence[str] = NORMALIZED,
        initial_state: InitialState | None = None,
    ) -> None:
        super().__init__()
        self.net = net
        self.reads = (reads,) if isinstance(reads, str) else tuple(reads)
        # What each site passes through first. Relabelling the actor's units adds their undoing.
        self.adapters = nn.ModuleList(nn.Sequential() for _ in self.reads)
        self.memory = None if initial_state is None else Memory(initial_state)

    def inputs(self, read: Mapping[str, Tree]) -> list[Tree]:
        """The network's arguments, given the actor's sites."""
        return [each(read[site]) for site, each in zip(self.reads, self.adapters, strict=True)]
