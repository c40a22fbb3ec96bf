"""Intervals, patch success and verdict rules: arrays in, values out, and no torch."""
