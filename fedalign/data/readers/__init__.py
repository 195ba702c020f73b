"""One reader for each layout of files. None of them runs code from a file or extracts an archive."""
