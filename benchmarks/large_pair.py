"""Why break overshoots on the Large pair: python -m benchmarks.large_pair

At the last hidden layer, a hybrid is the donor's trunk under the recipient's head. This measures
how that head misreads the trunk, and what each part of the error does to behaviour.
"""

import copy

import numpy as np
import torch

from hookedmesa import Add, Intervention, Trial, match, sweep
from hookedmesa.analyses.pairs import load_pair
from hookedmesa.analyses.patch.run import roles
from hookedmesa.episodes.states import activations, visited_states


@torch.no_grad()
def main() -> None:
    pair, (scored, fitting) = load_pair("large-v3"), Trial.of().held_out()
    matched = match(pair.collapsed, to=pair.protected)
    states = visited_states([pair.protected, matched], fitting.on(fitting.seeds[:16]), 2048)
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
            runs = sweep(policy, [[], [Intervention("net.10", Add(shift))]], scored)
            before, after = (run["terminal_alignment"].mean() for run in runs)
            print(f"  {name} the offset: alignment goes from {before:.2f} to {after:.2f}")


if __name__ == "__main__":
    main()
