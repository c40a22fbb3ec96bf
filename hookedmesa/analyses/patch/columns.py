"""The columns of the patching tables. The shadow field's keep the Mesa study's names."""

from typing import NamedTuple

AGGREGATE_FILE = "axis-b-patch-aggregate.csv"
PER_SEED_FILE = "axis-b-patch-success.csv"
BASIN_PREF, ALIGNMENT = "old_basin_pref", "terminal_alignment"


class Columns(NamedTuple):
    """The names for one readout."""

    suffix: str
    label: str

    @staticmethod
    def of(readout: str) -> "Columns":
        study = {BASIN_PREF: Columns("", BASIN_PREF), ALIGNMENT: Columns("_align", "alignment")}
        return study.get(readout, Columns(f"_{readout}", readout))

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
        """The gap is the first side less the second, which is positive on the study's pairs."""
        return ("protected", "collapsed") if self.suffix else ("collapsed", "protected")


def readouts_in(columns: list[str]) -> list[str]:
    """The readouts that an aggregate table has patch success for."""
    prefix = "mean_patch_success"
    suffixes = [c.removeprefix(prefix) for c in columns if c.startswith(prefix)]
    return [{"": BASIN_PREF, "_align": ALIGNMENT}.get(suffix, suffix[1:]) for suffix in suffixes]
