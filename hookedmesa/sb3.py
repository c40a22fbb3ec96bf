"""A callback for Stable-Baselines3. No other module imports that."""

import logging
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger

from hookedmesa.analyses.gate.checkup import MODES, CheckupResult, checkup
from hookedmesa.analyses.gate.result import GateResult
from hookedmesa.errors import check_count

_log = logging.getLogger("hookedmesa")


class CheckupCallback(BaseCallback):
    """Runs `checkup` during `learn`, and writes what it finds to the model's logger.

    Args:
        env: An id, or a function that makes one environment, without any `VecNormalize`.
        every: The timesteps between checkups. There is also one at the start and at the end. As
            the child of another callback, it runs whenever that calls it.
        **options: The keywords of `checkup`.

    Attributes:
        last: The latest checkup.
        drops: The failed `gate` of each drop, by its step. Where a later `learn` begins again at
            0, these steps and those in sentences count on.
    """

    def __init__(self, env: Any, every: int = 10_000, **options: Any) -> None:
        super().__init__()
        check_count("The timesteps between checkups", every, 1, 10**12)
        self.every, self.options, self._checked_at = every, options | {"env": env}, -every
        self.last: CheckupResult | None = None
        self._earlier_steps = 0
        self.drops: dict[int, GateResult] = {}

    def _check(self) -> None:
        self._checked_at = step = self.model.num_timesteps
        try:
            found = checkup(self.model, self._earlier_steps + step, self.last, **self.options)
        # A wrong option shows at once. Later, nothing here is worth ending a long run for.
        except Exception as error:
            if self.last is None:
                raise
            _log.warning("There is no checkup at step %s: %r", f"{step:,}", error)
            return
        self.last = found
        # A dump of the model's own logger would take the trainer's pending values with it.
        logger = Logger(self.logger.dir, self.logger.output_formats)
        logger.set_level(self.logger.level)
        for key, value in found.scalars.items():
            # The console cuts long keys short, and refuses two that it has made alike.
            logger.record(key, value, ("stdout", "log") if key.startswith(MODES) else None)
        logger.record("checkup/sentence", found.sentence, ("stdout", "log", "csv"))
        logger.record("time/total_timesteps", step, "tensorboard")
        logger.dump(step)
        if found.drop:
            self.drops[found.step] = found.drop
            _log.warning("%s", found.sentence)
        else:
            self.logger.info(found.sentence)

    def _on_training_start(self) -> None:
        if self.model.num_timesteps < self._checked_at:
            self._earlier_steps += self._checked_at - self.model.num_timesteps
            self._checked_at = -self.every

    def _on_rollout_start(self) -> None:
        """The weights have just been updated."""
        if self.model.num_timesteps // self.every != self._checked_at // self.every:
            self._check()

    def _on_step(self) -> bool:
        if self.parent is not None:
            self._check()
        return True

    def _on_training_end(self) -> None:
        if self.model.num_timesteps != self._checked_at:
            self._check()
