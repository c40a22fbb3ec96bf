"""Directions in a layer: bases and probes."""
