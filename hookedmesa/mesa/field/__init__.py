"""The shadow field."""
