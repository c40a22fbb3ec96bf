"""`stress`: how far each thing can change before a policy breaks."""
