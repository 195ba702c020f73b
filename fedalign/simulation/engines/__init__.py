"""Engines carry messages between the one ServerApp and the one ClientApp."""
