"""Policies in hookedmesa's own format: tensors, and a description of the layers. No code."""

from hookedmesa.formats.native.policy_file import policy_from_bytes, policy_to_bytes, save_policy

__all__ = ["policy_from_bytes", "policy_to_bytes", "save_policy"]
