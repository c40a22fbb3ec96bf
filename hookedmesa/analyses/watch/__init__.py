"""Replaying scored episodes for the viewer."""
