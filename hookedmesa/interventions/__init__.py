"""Interventions: a site, an edit, a donor, and when to act."""
