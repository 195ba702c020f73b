"""The workloads, and the settings that every tool trains with."""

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
    device: str = "cpu"
    pfl_processes: int = 1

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
        Workload("resnet20", "resnet20", clients=20, per_round=20, batch_size=64, timed_rounds=1),
        Workload("resnet18", "resnet18", clients=20, per_round=20, batch_size=64, timed_rounds=1),
    )
}
CPU_WORKLOADS = ("cross-silo", "cross-device", "mlp")
# Seconds a round on an H100 or H200.
GPU_AIMS = {
    "fedalign": {"cross-silo": 0.35, "cross-device": 0.05, "mlp": 0.025, "resnet20": 1.2, "resnet18": 2.4},
    "fedalign-bfloat16": {"cross-silo": 0.11, "cross-device": 0.05, "mlp": 0.025, "resnet20": 0.6, "resnet18": 1.4},
}
