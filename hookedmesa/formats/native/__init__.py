"""Policies in hookedmesa's own format: tensors, and a description of the layers. No code."""
