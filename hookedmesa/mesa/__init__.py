"""The Mesa study: its shadow field, trainer, zoo and claims. Nothing else imports it."""
