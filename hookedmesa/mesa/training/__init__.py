"""PPO on the shadow field, and pairs with a planted difference."""
