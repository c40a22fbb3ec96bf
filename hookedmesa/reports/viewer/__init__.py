"""The episode viewer: what it is given, and its HTML."""
