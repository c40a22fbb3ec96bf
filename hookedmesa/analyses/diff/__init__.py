"""`diff`: when, through which action and on which input does one policy lose to another?"""
