"""An exponential moving average of the global model. It is scored and saved, and training never sees it."""

import torch

from fedalign.clients.messages import State


class MovingAverage:
    """The mean of the rounds' models so far, in which one that is k rounds old has the weight `decay`ᵏ.

    The initial weights are no part of it. Integer buffers are the latest model's.
    """

    def __init__(self, decay: float) -> None:
        self._decay = decay
        self.state: State = {}

    def add(self, model: State, server_round: int) -> None:
        """Take in the `model` of `server_round`, which counts from 1."""
        share, state = (1 - self._decay) / (1 - self._decay**server_round), {}
        for name, latest in model.items():
            before = self.state.get(name, latest).to(latest.device)
            # A constant buffer may hold −inf, which no difference survives.
            mixed = (
                torch.where(before == latest, latest, before.lerp(latest, share))
                if latest.is_floating_point()
                else latest
            )
            state[name] = mixed.clone()
        self.state = state
