"""Results as terminal tables, files, plots and an HTML page."""
