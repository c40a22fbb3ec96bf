"""Symmetries of a network, and matching its units to another's."""
