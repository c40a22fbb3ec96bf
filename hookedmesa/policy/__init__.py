"""The hooked policy: its sites, its one forward pass, hooks, caches and action heads."""
