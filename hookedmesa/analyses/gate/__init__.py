"""Whether a new policy is worse than an old one: for CI, and inside training."""
