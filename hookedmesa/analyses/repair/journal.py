"""The episodes that a search has run, kept on disk until it ends, so that it can carry on.

A search makes the same requests each time, so it need only be given the answers again. They only
nominate edits, which are then confirmed afresh: a stale answer can cost a repair, never fake one.
"""

import json
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from hookedmesa.analyses.search import Scores
from hookedmesa.files import cache_folder, cache_key


class Journal:
    """`identity` is all that decides the search, with the unedited policy's own episodes."""

    def __init__(self, *identity: object) -> None:
        self._path = cache_folder() / "repairs" / f"{cache_key(*identity)}.jsonl"
        self.earlier: dict[str, Scores] = {}
        # The last line may have been cut short.
        with suppress(OSError, ValueError, AttributeError):
            for line in self._path.read_text(encoding="utf-8").splitlines():
                self.earlier |= {key: np.array(own, float) for key, own in json.loads(line).items()}

    def add(self, played: Mapping[str, Scores]) -> None:
        """A cache that cannot be written costs only the carrying on."""
        line = json.dumps({name: own.tolist() for name, own in played.items()})
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a", encoding="utf-8") as stream:
                stream.write(f"{line}\n")

    def close(self) -> None:
        with suppress(OSError):
            self._path.unlink()
