"""`export`: a policy as one file, with constant edits built in."""
