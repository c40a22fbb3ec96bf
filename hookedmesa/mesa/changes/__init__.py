"""`world_changes`: which changes to the shadow field does a policy react to?"""
