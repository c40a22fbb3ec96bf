"""A module for each kind of result, with its `describe` and its `figures`."""
