"""Checkpoints that hold weights and no graph: one module for each training framework."""
