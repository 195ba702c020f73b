"""The three workloads, and the settings that every tool trains with."""

from dataclasses import dataclass, replace

OPTIMIZER = {"lr": 0.01, "momentum": 0.9, "weight_decay": 5e-4}


@dataclass(frozen=True)
class Workload:
    name: str
    model: str
    clients: int
    per_round: int
    batch_size: int
    timed_rounds: int
    examples: int = 50_000

    @property
    def examples_per_round(self) -> int:
        return self.examples // self.clients * self.per_round

    def toy(self) -> "Workload":
        """A few seconds of the same kind of work, for trying the harness."""
        return replace(self, clients=8, per_round=4, timed_rounds=1, examples=640)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("cross-silo", "cnn", clients=20, per_round=20, batch_size=64, timed_rounds=1),
        Workload("cross-device", "cnn", clients=1_000, per_round=50, batch_size=10, timed_rounds=3),
        Workload("mlp", "mlp", clients=100, per_round=20, batch_size=50, timed_rounds=5),
    )
}
