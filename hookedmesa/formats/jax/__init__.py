"""Policies that were trained in JAX, rebuilt in torch without importing it."""
