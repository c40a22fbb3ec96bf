"""`evaluate`: how does a policy behave?"""
