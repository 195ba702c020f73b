"""Local training and the ClientApp, and the calls for a ClientApp of your own."""

from fedalign.clients.own_app import answer_roll_call, apply_mask

__all__ = ["answer_roll_call", "apply_mask"]
