"""State that the server keeps from round to round, entry by entry of the model."""

from fedalign.messages import State
from fedalign.strategies.client_store import ClientStore


class Stateful:
    """Whatever is kept in `memory` goes into checkpoints, and is cleared where a reset redraws the model."""

    @property
    def memory(self) -> ClientStore:
        """Named sets of tensors, each under the model's own names and shapes."""
        # Made on first use, so that a subclass need not call a constructor.
        if "_memory" not in self.__dict__:
            self.__dict__["_memory"] = ClientStore()
        return self.__dict__["_memory"]

    def forget(self, entries: State) -> None:
        """Zero what is kept for `entries`. A tensor named "momentum/fc1.weight" counts as that weight's too."""
        for owner in self.memory if entries else []:
            tensors = self.memory[owner]
            for name, tensor in tensors.items():
                cleared = entries.get(name, entries.get(name.rpartition("/")[2]))
                if cleared is not None and cleared.shape == tensor.shape:
                    tensors[name] = tensor.masked_fill(cleared.to(tensor.device), 0)
            self.memory[owner] = tensors
