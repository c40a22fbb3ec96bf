"""Stable-Baselines3 and sb3-contrib models, zipped or live, without importing either."""
