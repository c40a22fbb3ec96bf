"""The one episode loop, its record, `Trial`, and the one sweep."""
