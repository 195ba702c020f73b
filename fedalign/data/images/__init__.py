"""Images: a reader for each layout of files, decoding and preprocessing."""
