"""Subspaces, weight matching and similarity."""
