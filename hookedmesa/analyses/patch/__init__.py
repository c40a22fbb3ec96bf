"""`patch` and `verdict`: in which layer do two policies differ?"""
