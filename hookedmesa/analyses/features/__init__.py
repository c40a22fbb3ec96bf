"""`features`: which sparse features make up a layer, and does the policy run on them?"""
