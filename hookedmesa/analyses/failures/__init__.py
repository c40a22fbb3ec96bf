"""`failures`: how one policy fails, and a warning before it does."""
