"""The ServerApp, its round loop, and the writing of a run's folder."""
