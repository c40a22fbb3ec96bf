"""Results as JSON."""

import json
import math
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import pandas as pd

from hookedmesa.errors import encodable


def plain(value: object) -> Any:
    """`value` in JSON's own types. A table becomes its rows, and an undefined number None."""
    if isinstance(value, pd.DataFrame):
        return plain(value.to_dict("records"))
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, dict):
        return {plain(str(key)): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, str):
        # Bytes of a file's name that are not UTF-8 become codes, as in the tables.
        return encodable(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if is_dataclass(value):
        return {each.name: plain(getattr(value, each.name)) for each in fields(value)}
    return value


def json_text(value: object) -> str:
    return json.dumps(plain(value), indent=1, allow_nan=False) + "\n"
