"""Reading and writing files, one module for each format. No reader runs code from a file."""
