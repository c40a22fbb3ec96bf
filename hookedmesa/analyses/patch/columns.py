"""The columns of the patching tables. A bundled environment may name its own."""

from typing import NamedTuple

from hookedmesa.registry import REGISTRY

AGGREGATE_FILE = "axis-b-patch-aggregate.csv"
PER_SEED_FILE = "axis-b-patch-success.csv"


class Columns(NamedTuple):
    """The names for one readout."""

    suffix: str
    label: str

    @staticmethod
    def of(readout: str) -> "Columns":
        return Columns(*REGISTRY.readout_columns.get(readout, (f"_{readout}", readout)))

    @property
    def statistics(self) -> tuple[str, str, str]:
        name = f"patch_success{self.suffix}"
        return f"mean_{name}", f"median_{name}", f"{name}_ratio_of_means"

    def mean(self, side: str) -> str:
        return f"mean_{side}_{self.label}"

    @property
    def has_gap(self) -> str:
        return f"has_gap{self.suffix}"

    @property
    def gap_sides(self) -> tuple[str, str]:
        """The gap is the first side less the second."""
        return ("protected", "collapsed") if self.suffix else ("collapsed", "protected")


def readouts_in(columns: list[str]) -> list[str]:
    """The readouts that an aggregate table has patch success for."""
    prefix = "mean_patch_success"
    suffixes = [c.removeprefix(prefix) for c in columns if c.startswith(prefix)]
    named = {suffix: readout for readout, (suffix, _) in REGISTRY.readout_columns.items()}
    return [named.get(suffix, suffix[1:]) for suffix in suffixes]
