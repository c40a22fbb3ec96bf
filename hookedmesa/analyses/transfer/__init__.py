"""`diff` of one policy in two environments."""
