"""Hooks, probes and closed-loop activation patching for reinforcement-learning policies."""

import lazy_loader

from hookedmesa.mesa import bundle

bundle.register()

# The public names are in __init__.pyi. Each is imported on first use, so that reading saved
# results does not load torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
