"""`subspace`: how many directions of a layer carry the difference?"""
