"""Adding a trained policy to a zoo's folder and its manifest."""

import json
from pathlib import Path

from hookedmesa.episodes.rollout import rollout
from hookedmesa.files import locked, sha256_of, whole_file
from hookedmesa.formats.native import save_policy
from hookedmesa.mesa.zoo.catalogue import MANIFEST, MANIFEST_VERSION, read_manifest, weights_path
from hookedmesa.policy.hooked_policy import HookedMesaPolicy


def store_policy(name: str, policy: HookedMesaPolicy, folder: Path) -> None:
    path = weights_path(name, folder)
    # A file that the manifest does not list is what an interrupted call left.
    save_policy(policy, path, overwrite=True)
    readouts = rollout(policy).readouts
    entry = {
        "tier": policy.info.tier,
        **policy.info.training,
        "provenance": policy.info.provenance,
        "sha256": sha256_of(path),
        "measured": {
            readout: round(float(readouts[readout].mean()), 4)
            for readout in ("terminal_alignment", "old_basin_pref", "success")
        },
    }
    with locked(folder), whole_file(folder / MANIFEST) as staging:
        manifest = {"version": MANIFEST_VERSION, "policies": read_manifest(folder) | {name: entry}}
        staging.write_text(json.dumps(manifest, indent=1, sort_keys=True) + "\n", encoding="utf-8")
