"""The match between networks that differ in one Linear layer at most, however large the change."""

from hookedmesa.matching.symmetry import Relabelling, Symmetry
from hookedmesa.matching.unit_search import Matrix, best_relabelling

# Float32 rounding, with room for a normaliser that has been folded in.
EXACT_WITHIN = 1e-5


def _exact_layers(
    target: list[Matrix], source: list[Matrix], symmetries: list[Symmetry]
) -> list[Relabelling]:
    """Relabellings from the first layer on, for as long as they make the weights equal."""
    layers: list[Relabelling] = []
    for wanted, given, symmetry in zip(target, source, symmetries, strict=False):
        if layers:
            given, before = given.clone(), layers[-1]
            given[:, : len(before.order)] = given[:, before.order] / before.factor
        lengths = [
            m.norm(dim=1) if symmetry == "scale" else m.new_ones(len(m)) for m in (wanted, given)
        ]
        wanted_length, length = (values.masked_fill(values == 0, 1) for values in lengths)
        scores = (wanted / wanted_length[:, None]) @ (given / length[:, None]).T
        found = best_relabelling(scores, symmetry)
        order, factor = found.order, found.factor * wanted_length / length[found.order]
        if (wanted - given[order] * factor[:, None]).norm() > EXACT_WITHIN * wanted.norm():
            break
        layers.append(Relabelling(order, factor))
    return layers


def one_layer_apart(
    target: list[Matrix], source: list[Matrix], symmetries: list[Symmetry]
) -> list[Relabelling] | None:
    """Match from the input and from the output. None unless the two exact parts meet."""
    from_input = _exact_layers(target, source, symmetries)
    remaining = symmetries[len(from_input) :][::-1]
    wanted, given = ([matrix[:, :-1].T for matrix in reversed(side)] for side in (target, source))
    from_output = _exact_layers(wanted, given, remaining)
    if len(from_output) < len(remaining):
        return None
    return from_input + [Relabelling(layer.order, 1 / layer.factor) for layer in from_output[::-1]]
