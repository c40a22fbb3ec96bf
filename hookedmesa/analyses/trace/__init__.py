"""`trace`: through which units, and at which steps, does an input reach behaviour?"""
