"""One folder for each analysis, with its function, its result and its view."""
