"""The hooked policy, its hook points, cache and action heads."""
