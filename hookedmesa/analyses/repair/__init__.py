"""`repair`: the smallest edit that makes a policy better."""
