"""Where and how a run computes."""

from typing import Annotated, Literal

from pydantic import Field

from fedalign.config.base import Float, Int, OneOf, Section, UsedIf, or_word

Workers = Annotated[Annotated[Int, Field(ge=0, le=1_024)] | Literal["auto"], or_word("auto", "a count from 0 to 1024")]
Lanes = Annotated[Annotated[Int, Field(ge=1, le=256)] | Literal["auto"], or_word("auto", "a count from 1 to 256")]


class EngineSettings(Section):
    name: Annotated[str, OneOf(("local", "flower"))] = "local"
    """`local` is the embedded engine; `flower` is Flower's simulation runtime on Ray."""
    workers: Workers = "auto"
    """Worker processes. 0 trains in the server's process. `auto` is one per core, 0 with one CUDA GPU, or else one
    per GPU."""
    lanes: Lanes = "auto"
    """Clients in flight in one process. `auto` is 1 on a CPU, and on a CUDA GPU as many as fit, up to 32. The result
    does not depend on it."""
    device: Annotated[str, OneOf(("auto", "cpu", "cuda", "mps"))] = "auto"
    """Where clients compute. `auto` is `cuda` if present, else `cpu`."""
    precision: Annotated[str, OneOf(("float32", "bfloat16"))] = "float32"
    """The type of training's forward pass. On recent NVIDIA GPUs `float32` convolutions train in TF32. Weights and
    scoring are true float32."""
    kernels: Annotated[str, OneOf(("auto", "pytorch"))] = "auto"
    """`auto` trains the built-in CNN, LeNet and MLP on faster C kernels where it can: on a CPU, in float32, with a
    C compiler. They round differently from PyTorch's, so a resumed run keeps the kernels that it began with."""
    deterministic: Annotated[bool, UsedIf("device", lambda engine: engine.device != "cpu", swappable=True)] = True
    """If false, a GPU may use faster kernels, whose sums can differ between runs."""
    capture: bool = True
    """If false, a GPU runs every step from Python, not as a CUDA graph. That is slower, with the same result."""
    state_mb: Float = Field(256.0, ge=0)
    """Megabytes of clients' state that a method may hold in memory. Past that it lives in the run's `state/` folder.
    The result does not depend on it."""
