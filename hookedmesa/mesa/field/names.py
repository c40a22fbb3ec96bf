"""What the shadow field and its parts are called. It imports nothing."""

FIELD, GYMNASIUM_ID = "shadow-field", "hookedmesa/ShadowField-v0"
BASIN_PREF, ALIGNMENT = "old_basin_pref", "terminal_alignment"
CONTROLLER_NAMES = ("oracle", "hand-coded")
