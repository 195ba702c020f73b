"""The round loop behind the ServerApp."""
