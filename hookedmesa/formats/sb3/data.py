"""A zip's `data` entry: the model's attributes, as JSON with pickles inside."""

import base64
import json
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

from gymnasium import Space, spaces

from hookedmesa.errors import InputError
from hookedmesa.formats.inert_pickle import as_array, as_mapping, attributes, read_pickle

MAX_CATEGORIES = 2**20


class Data(Mapping[str, Any]):
    """Reads like `vars(model)`. A pickled attribute is read, inertly, when it is asked for."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self.written: dict[str, Any] = json.loads(archive.read("data"))

    def __getitem__(self, name: str) -> Any:
        entry = self.written[name]
        # The readable copy beside a pickle is rounded, and may be elided.
        if isinstance(entry, dict) and ":serialized:" in entry:
            pickled = read_pickle(base64.b64decode(entry[":serialized:"]))
            return _space(pickled) if name.endswith("_space") else pickled
        return entry

    def __iter__(self) -> Iterator[str]:
        return iter(self.written)

    def __len__(self) -> int:
        return len(self.written)


def _space(pickled: Any) -> Space[Any]:
    """Today's Gymnasium space, from the record of any version's, or of gym's."""
    kind, fields = pickled.class_name, attributes(pickled)
    if kind == "Dict":
        parts = as_mapping(fields["spaces"]) or {}
        # A list keeps the saved order, in which features are joined.
        return spaces.Dict([(key, _space(part)) for key, part in parts.items()])
    if kind == "Box":
        low, high = as_array(fields["low"]), as_array(fields["high"])
        return spaces.Box(low, high, dtype=low.dtype.type)
    if kind not in ("Discrete", "MultiDiscrete", "MultiBinary"):
        raise InputError(f"it has a space of the kind {kind or 'custom'}, which is not supported.")
    counts = as_array(fields["nvec" if kind == "MultiDiscrete" else "n"]).astype(int)
    if (counts.prod if kind == "MultiBinary" else counts.sum)(dtype=float) > MAX_CATEGORIES:
        raise InputError(f"its {kind} space is past the limit of {MAX_CATEGORIES:,} values.")
    if kind == "MultiBinary":
        return spaces.MultiBinary(counts.tolist())
    start = as_array(fields.get("start", 0)).astype(int)
    if kind == "Discrete":
        return spaces.Discrete(int(counts), start=int(start))
    return spaces.MultiDiscrete(counts, start=start + 0 * counts)
