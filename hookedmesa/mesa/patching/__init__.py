"""`patch`, `verdict` and `subspace`: the audit, with the study's protocol and its tables."""
