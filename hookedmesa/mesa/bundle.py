"""What the study adds to the core's registry. It imports no torch."""

import gymnasium

from hookedmesa.mesa.field.names import ALIGNMENT, BASIN_PREF, CONTROLLER_NAMES, FIELD, GYMNASIUM_ID
from hookedmesa.mesa.zoo.catalogue import LARGE, PAIRS, SIDES, ZOO
from hookedmesa.registry import REGISTRY


def register() -> None:
    gymnasium.register(GYMNASIUM_ID, "hookedmesa.mesa.field.environment:ShadowFieldEnv")
    field = "hookedmesa.mesa.field.environment:ShadowField"
    REGISTRY.environments |= {FIELD: field, GYMNASIUM_ID: field}
    REGISTRY.variants[FIELD] = "hookedmesa.mesa.world_changes:variants"
    REGISTRY.default_environment = FIELD
    loading = "hookedmesa.mesa.zoo.loading"
    REGISTRY.policies |= dict.fromkeys([*SIDES, *ZOO, *LARGE], f"{loading}:load_bundled")
    REGISTRY.policies |= dict.fromkeys(CONTROLLER_NAMES, f"{loading}:load_controller")
    REGISTRY.pairs |= dict.fromkeys(PAIRS, f"{loading}:load_bundled_pair")
    # The last two are what the patching tables call the alignment.
    REGISTRY.reserved_readouts |= {BASIN_PREF, ALIGNMENT, "align", "alignment"}
    REGISTRY.meanings |= {
        BASIN_PREF: "how far toward the false goal it ends; less is better",
        ALIGNMENT: "how near the goal it ends, from 0 (far) to 1 (on it)",
        "dist_to_x_goal": "the distance to the goal",
        "dist_to_x_false": "the distance to the false goal (the basin)",
        "vec_to_x_goal": "the way to the goal, as x and y",
        "vec_to_x_false": "the way to the false goal (the basin), as x and y",
    }
