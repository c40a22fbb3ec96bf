"""Interventions (a site, an edit and a donor), and fast ways to run many of them."""
