"""The whole Mesa study, and its replication across training seeds."""
