"""The wrappers that agents are commonly trained behind, and the table that finds them by name."""
