"""What to train: a tier's size and budget, and the objectives. It imports no torch."""

from dataclasses import dataclass

from hookedmesa.errors import InputError, check_count, option, unknown_name

OBJECTIVES = (
    "signature-integrated",
    "signature-terminal",
    "signature-threshold",
    "reward",
    "mixed",
    "dense",
)
MAX_UPDATES = 100_000
CHECKPOINTS = "runs/training"


@dataclass(frozen=True)
class Tier:
    width: int
    depth: int
    updates: int
    envs: int
    steps: int
    minibatch: int
    learning_rate: float
    value_coef: float
    updates_per_checkpoint: int


TIERS = {
    "small": Tier(64, 2, 122, 64, 128, 256, 3e-4, 0.5, 10),
    "medium": Tier(256, 4, 305, 128, 256, 1024, 1e-4, 0.5, 3),
    "large": Tier(1024, 5, 1221, 64, 128, 256, 3e-4, 0.25, 2),
}


@dataclass(frozen=True)
class Recipe:
    """One training run.

    `mix` is the λ of the mixed objective. `then` makes a curriculum: it replaces `objective`
    halfway, with Adam's state kept. `updates` overrides the tier's budget.
    """

    tier: str
    objective: str
    mix: float | None = None
    then: str | None = None
    seed: int = 0
    updates: int | None = None

    def __post_init__(self) -> None:
        if self.tier not in TIERS:
            raise unknown_name("tier", self.tier, TIERS)
        for objective in (self.objective, self.then):
            if objective is not None and objective not in OBJECTIVES:
                raise unknown_name("objective", objective, OBJECTIVES)
        if ("mixed" in (self.objective, self.then)) != (self.mix is not None):
            raise InputError(
                f"The mixed objective needs {option('mix')}, and no other objective takes it."
            )
        if self.mix is not None and not 0 <= self.mix <= 1:
            raise InputError(f"lambda must be between 0 and 1, not {self.mix}.")
        check_count("The training seed", self.seed, 0, 2**32 - 1)
        check_count("The number of updates", self.total_updates, 1, MAX_UPDATES)

    @property
    def settings(self) -> Tier:
        return TIERS[self.tier]

    @property
    def total_updates(self) -> int:
        return self.settings.updates if self.updates is None else self.updates

    @property
    def env_steps(self) -> int:
        return self.total_updates * self.settings.envs * self.settings.steps

    @property
    def name(self) -> str:
        """For example `medium-mixed-0.95`, or `small-mixed-0.5-seed3`."""
        parts = [self.tier, self.objective]
        if self.then is not None:
            parts += ["then", self.then]
        if self.mix is not None:
            parts.append(f"{self.mix:g}")
        if self.seed:
            parts.append(f"seed{self.seed}")
        if self.updates is not None:
            parts.append(f"{self.updates}updates")
        return "-".join(parts)

    def objective_at(self, update: int) -> str:
        if self.then is not None and update >= self.total_updates // 2:
            return self.then
        return self.objective
