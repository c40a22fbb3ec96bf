"""`ablate`: which units, directions or observation channels does behaviour depend on?"""
