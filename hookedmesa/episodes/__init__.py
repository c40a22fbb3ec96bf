"""The one episode loop, and its record."""
