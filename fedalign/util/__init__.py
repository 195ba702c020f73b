"""Plumbing that knows nothing of federated learning: files, imports, progress bars and limits."""
