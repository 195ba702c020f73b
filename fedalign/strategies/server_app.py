"""The ServerApp, under the name that released Flower projects give it."""

from fedalign.server.app import app, main

__all__ = ["app", "main"]
