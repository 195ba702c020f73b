"""Stragglers: clients that stop early, and send what they have."""

from collections.abc import Sequence

from fedalign.seeding import numpy_rng
from fedalign.strategies.updates import Round


def cut_short(current: Round, sampled: Sequence[int], share: float, seed: int, *, by_coin: bool) -> None:
    """Tell that `share` of the `sampled` clients to take from one to all but one of their steps, uniformly.

    With `by_coin` the share is each client's own chance, as privacy needs: no client's presence then affects another.
    """
    draws = {client: numpy_rng(seed, "stragglers", current.number, client).random(2).tolist() for client in sampled}
    count = sum(coin < share for coin, _ in draws.values()) if by_coin else int(share * len(sampled) + 0.5)
    for client in sorted(sampled, key=draws.__getitem__)[:count]:
        # One that dropped out was sent nothing.
        if client in current._sent:
            steps = 1 + int(draws[client][1] * (current._workload(client).steps - 1))
            current._sent[client] = current._sent[client] | {"steps": steps}
