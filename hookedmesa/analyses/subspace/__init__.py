"""How many directions of a layer carry the difference? `mesa/patching/` makes `subspace` of it."""
