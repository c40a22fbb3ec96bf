"""Environments that advance a batch of episodes, one seed to a row."""
