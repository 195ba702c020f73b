"""Differential privacy for clients: the mechanism, its ε, and what it refuses."""
