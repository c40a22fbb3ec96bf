"""Format 1 held one Sequential on one flat observation."""

from torch import Tensor

from hookedmesa.formats.native.values import Json


def _network(description: Json) -> Json:
    if not isinstance(description, list):
        return description
    children = [[str(index), _network(child)] for index, child in enumerate(description)]
    return {"type": "Sequential", "children": children}


def migrated(tensors: dict[str, Tensor], fields: Json) -> tuple[dict[str, Tensor], Json]:
    """The same policy, as format 2 describes it."""
    names = {"obs_mean": "encoder.0.mean", "obs_std": "encoder.0.std"}
    old = fields["encoder"]
    encoder = {
        "shape": list(tensors["obs_mean"].shape),
        "clip": old["obs_clip"],
        "categories": old["obs_categories"],
        "raw_shape": old["obs_shape"],
        "channels_first": False,
    }
    return {names.get(name, name): values for name, values in tensors.items()}, fields | {
        "net": _network(fields["net"]),
        "encoder": [["", encoder]],
        # It did not record whether a discrete head's inputs are logits or action values.
        "distribution": None,
        **dict.fromkeys(("memory", "critic", "environment")),
        "observation_space": [],
        "action_space": [],
    }
