"""How the models are scored."""

from pydantic import Field

from fedalign.config.base import Float, Int, Section


class EvalSettings(Section):
    every: Int = Field(1, ge=0)
    """Score the global model every this many rounds. The last round, and a task's last, are scored even with 0."""
    ema: Float | None = Field(None, ge=0, lt=1)
    """Also score, and save, a moving average of the global model with this decay a round. Training is unchanged."""
    clients: bool = False
    """Also score each client on its own test examples. It is always done under `strategy.keep_local`."""
