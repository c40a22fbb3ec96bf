"""`inspect`: what was understood of a policy?"""
