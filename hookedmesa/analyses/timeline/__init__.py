"""`timeline`: when in a training run did the policy get worse, and how?"""
