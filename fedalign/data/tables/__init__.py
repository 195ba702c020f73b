"""Tables of features or texts, from their files to rows that a model takes."""
