"""Stable-Baselines3 and sb3-contrib models, zipped or live, without importing either."""

from hookedmesa.formats.sb3.live import from_live_model, is_live_model
from hookedmesa.formats.sb3.zips import from_saved_policy, from_zip, is_saved_policy

__all__ = ["from_live_model", "from_saved_policy", "from_zip", "is_live_model", "is_saved_policy"]
