"""The command line. `hookedmesa` is imported inside commands, so that --help is quick."""
