"""`probe`: what can a linear map read from each layer?"""
