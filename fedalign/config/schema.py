"""An experiment's whole configuration."""

from typing import Annotated, Any

from pydantic import Field

from fedalign.config.base import Float, Int, OneOf, Section, used_if_set
from fedalign.config.data import TEXTS, DataSettings, PartitionSettings, StreamSettings
from fedalign.config.engine import EngineSettings
from fedalign.config.evaluation import EvalSettings
from fedalign.config.local import LocalSettings
from fedalign.config.model import ModelSettings
from fedalign.config.plasticity import DiagnosticsSettings, ResetSettings
from fedalign.config.privacy import PrivacySettings
from fedalign.config.protocol import ClockSettings, ProtocolSettings
from fedalign.config.training import PRESETS, ClientSettings, StrategySettings
from fedalign.config.uploads import AttackSettings, StragglerSettings, UploadSettings

ALIGNMENTS = ("none", "weight", "activation", "ste", "anneal", "rotation", "learned")

_MEASURED = used_if_set("every", swappable=True)


class BarrierSettings(Section):
    every: Int = Field(10, ge=0)
    """Measure barriers every this many rounds and in the last; 0 never does."""
    points: Annotated[Int, _MEASURED] = Field(11, ge=3, le=1_001)
    """Evenly spaced points on a path, ends included. An even count gets the midpoint too."""
    pairs: Annotated[Int, _MEASURED] = Field(3, ge=0, le=1_000)
    """Paths between sampled pairs of clients."""
    to_global: Annotated[Int, _MEASURED] = Field(3, ge=0, le=1_000)
    """Paths from sampled clients to the global model."""
    examples: Annotated[Int, _MEASURED] = Field(1_000, ge=1)
    """The fixed examples that every point is scored on, at most the whole split."""
    split: Annotated[str, OneOf(("test", "train", "validation")), _MEASURED] = "test"
    """Where those examples come from."""
    align: Annotated[str, OneOf(ALIGNMENTS), _MEASURED] = "none"
    """Also measure each pair after matching its neurons by this method."""
    calibration_examples: Annotated[Int, _MEASURED] = Field(1_000, ge=2)
    """Examples for calibrating logits, and training examples for re-estimating BatchNorm statistics and matching."""
    calibration_split: Annotated[Annotated[str, OneOf(("test", "train", "validation"))] | None, _MEASURED] = None
    """Where the examples for calibrating logits come from. Unset: `split`, after the scored examples; if too few are
    left, each half of the scored examples calibrates the other. `train` is refused unless `split` is `train` too."""


class OutputSettings(Section):
    checkpoint_seconds: Float = Field(10.0, ge=0)
    """Save a checkpoint after a round when the last one is this old; 0 saves every round."""
    keep_clients: bool = False
    """Save the last round's client models under `clients/`."""
    report: bool = True
    """Write `report.html`."""
    tensorboard: bool = False
    """Also log to `tensorboard/`. Needs the `tensorboard` extra."""
    wandb: bool = False
    """Also log to Weights & Biases. Needs the `wandb` extra."""


class Arm(Section):
    label: str = Field(min_length=1, max_length=200)
    """The arm's name in tables and plots."""
    set: dict[str, Any] = {}
    """Settings that this arm changes."""
    tune: dict[str, Any] = {}
    """Keys to tune for this arm, each with its values. With none, as in `tune = ["client.lr"]`, tuning starts at the
    arm's own value."""


class Config(Section):
    """An experiment's settings, as docs/config.md lists them. `load_config` makes one."""

    seed: Int = Field(0, ge=0, lt=2**63)
    """Fixes the partition, initialisation, cohorts, batches and masks."""
    rounds: Int = Field(50, ge=1, le=10_000_000)
    """Rounds of training."""
    data: DataSettings = Field(default_factory=DataSettings)
    partition: PartitionSettings = Field(default_factory=PartitionSettings)
    model: ModelSettings = Field(default_factory=ModelSettings)
    strategy: StrategySettings = Field(default_factory=StrategySettings)
    client: ClientSettings = Field(default_factory=ClientSettings)
    local: LocalSettings = Field(default_factory=LocalSettings)
    protocol: ProtocolSettings = Field(default_factory=ProtocolSettings)
    clock: ClockSettings = Field(default_factory=ClockSettings)
    privacy: PrivacySettings = Field(default_factory=PrivacySettings)
    upload: UploadSettings = Field(default_factory=UploadSettings)
    stragglers: StragglerSettings = Field(default_factory=StragglerSettings)
    attack: AttackSettings = Field(default_factory=AttackSettings)
    stream: StreamSettings = Field(default_factory=StreamSettings)
    reset: ResetSettings = Field(default_factory=ResetSettings)
    diagnostics: DiagnosticsSettings = Field(default_factory=DiagnosticsSettings)
    eval: EvalSettings = Field(default_factory=EvalSettings)
    barrier: BarrierSettings = Field(default_factory=BarrierSettings)
    engine: EngineSettings = Field(default_factory=EngineSettings)
    output: OutputSettings = Field(default_factory=OutputSettings)
    arm: list[Arm] = []

    @property
    def scores_training_set(self) -> bool:
        """Whether the stream's tasks are judged on what they trained on: random labels, and permuted text."""
        return self.stream.name == "random-label" or (self.stream.name == "permuted" and self.data.name in TEXTS)

    @property
    def is_personalised(self) -> bool:
        """Whether each client uses a model of its own, by which the run is then judged."""
        return self.strategy.name != "centralised" and bool(self.strategy.kept_local or self.local.is_personal)

    @property
    def methods(self) -> dict[str, dict[str, Any]]:
        """Every local method of the run, in order, with its options. A method given by import path has no options."""
        preset = [self.strategy.name] if self.strategy.name in PRESETS else []
        tables = {name: getattr(self.local, name.replace("-", "_"), None) for name in (*self.local.chosen, *preset)}
        return {name: table.model_dump() if table else {} for name, table in tables.items()}
