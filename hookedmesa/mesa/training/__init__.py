"""PPO on the shadow field."""
