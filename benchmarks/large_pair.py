"""Why break overshoots on the Large pair: python -m benchmarks.large_pair

At the last hidden layer, a hybrid is the donor's trunk under the recipient's head. This measures
how that head misreads the trunk, and what each part of the error does to behaviour.
"""

import copy

import numpy as np
import torch

from hookedmesa import Add, Constant, ShadowField, match
from hookedmesa.analyses.pairs import load_pair
from hookedmesa.analyses.patch.protocols import roles
from hookedmesa.analyses.preparation import activations, visited_observations
from hookedmesa.interventions.edit_sweep import sweep_edits


@torch.no_grad()
def main() -> None:
    pair, env = load_pair("large-v3"), ShadowField()
    scored, fitted = env.held_out_slates(None, None, None)
    matched = match(pair.collapsed, to=pair.protected)
    states = visited_observations([pair.protected, matched], env, fitted[:16], 2048)
    for direction, recipient, donor in roles(pair.protected, matched):
        trunk = activations(donor, states, "net.9")
        own, misread = donor.net[-1](trunk), recipient.net[-1](trunk)
        gain = [np.polyfit(own[:, axis], misread[:, axis], 1)[0] for axis in (0, 1)]
        offset = (misread - own).mean(dim=0)
        print(f"{direction}: gain {np.round(gain, 2)}, offset {offset.numpy().round(2)}")
        hybrid = copy.deepcopy(donor)
        hybrid.net[-1].load_state_dict(recipient.net[-1].state_dict())
        for name, policy, shift in (
            ("donor, plus", donor, offset),
            ("hybrid, less", hybrid, -offset),
        ):
            runs = sweep_edits(
                policy, "net.10", [Add(0 * shift), Add(shift)], Constant(), env, scored
            )
            before, after = (run["terminal_alignment"].mean() for run in runs)
            print(f"  {name} the offset: alignment goes from {before:.2f} to {after:.2f}")


if __name__ == "__main__":
    main()
