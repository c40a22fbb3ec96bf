"""`steer`: what happens when a direction is added to a layer?"""
