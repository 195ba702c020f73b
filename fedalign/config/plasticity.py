"""Settings for resets and diagnostics."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from fedalign.config.base import PATH, Float, Int, OneOf, Section, UsedIf, as_list, or_word, used_if_set, used_with

RESETS = ("none", "snr", "redo", "cbp", "interpolate", "shrink-perturb", "head")
RANKINGS = ("top", "bottom", "random")
SCORES = ("activation", "utility")
ACTIONS = ("recycle", "restore", "noise", "interpolate")
RANKS = ("feature", "curvature", "fisher")

Every = Annotated[
    Annotated[Int, Field(ge=1)] | Literal["task"] | None, or_word("task", "a number of rounds, at least 1")
]

_SCORED = used_with("select", "top", "bottom", "dormant")
_RANKED = used_with("select", *RANKINGS)
_SILENT = used_with("select", "silent")
_NO_PERCENTILE = UsedIf("percentile", lambda snr: snr.percentile is None)
_NO_THRESHOLDS = UsedIf("threshold_percentile", lambda snr: snr.threshold_percentile is None)
_MEASURED = used_if_set("every", swappable=True)


class ScheduleSettings(Section):
    every: Every = None
    """Rounds between resets, or `task`. Unset: `reset.every`."""


class UnitResetSettings(ScheduleSettings):
    """What every reset that chooses units shares."""

    select: Annotated[str, OneOf(RANKINGS)] = "bottom"
    """Which units of each layer: the `top` or `bottom` ones by `score`, or `random` ones."""
    score: Annotated[str, OneOf(SCORES), _SCORED] = "activation"
    """What `top` and `bottom` rank by: mean absolute `activation`, or `utility`, that times the outgoing weights."""
    fraction: Annotated[Float, _RANKED] = Field(0.2, gt=0, le=1)
    """The share of each layer that `top`, `bottom` and `random` take."""
    action: Annotated[str, OneOf(ACTIONS)] = "recycle"
    """What happens to the chosen units."""
    weight: Annotated[Float, used_with("action", "interpolate")] = Field(0.5, gt=0, le=1)
    """For the action `interpolate`: w, the share of the permuted model."""
    permutations: Annotated[Int, used_with("action", "interpolate")] = Field(1, ge=1, le=100)
    """For the action `interpolate`: how many permuted models are averaged."""
    noise: Annotated[Float, used_with("action", "noise")] = Field(0.01, gt=0)
    """For the action `noise`: its standard deviation."""


class SnrSettings(UnitResetSettings):
    select: Annotated[str, OneOf(("silent", *RANKINGS))] = "silent"
    """`silent` takes units whose silence is too long to be chance."""
    eta: Annotated[Float, _SILENT, _NO_PERCENTILE, _NO_THRESHOLDS] = Field(0.01, gt=0, lt=1)
    """η: a silence of a examples is too long when (1−p)^a ≤ η, for the unit's firing rate p."""
    window: Annotated[Int, _SILENT] = Field(10, ge=1, le=10_000)
    """The rounds before a silence over which p is measured, or those between changes of a threshold."""
    min_rounds: Annotated[Int | None, _SILENT] = Field(None, ge=1)
    """The shortest silence, in whole rounds. Unset: ⌈1 / (strategy.fraction × (1 − strategy.dropout))⌉."""
    grace_examples: Annotated[Int, _SILENT, _NO_THRESHOLDS] = Field(1_000, ge=1)
    """A unit that has never fired has no rate, and is chosen after this many examples."""
    percentile: Annotated[Float | None, _SILENT] = Field(None, gt=0, le=100)
    """Instead of η: a silence is too long when it exceeds this percentile of the unit's last `window` silences."""
    threshold_percentile: Annotated[Float | None, _SILENT] = Field(None, gt=0, le=100)
    """Instead of η, the rule in the authors' code, which uses 99: each unit has a threshold, and after every `window`
    it falls to this percentile of the unit's silences."""
    threshold_growth: Annotated[Float, _SILENT, used_if_set("threshold_percentile")] = Field(2.0, ge=1)
    """The factor by which a threshold grows when that percentile is not below it."""

    @model_validator(mode="after")
    def _check_rule(self) -> Self:
        if self.percentile and self.threshold_percentile:
            raise ValueError("percentile and threshold_percentile are two rules; set one")
        return self


class RedoSettings(UnitResetSettings):
    select: Annotated[str, OneOf(("dormant", *RANKINGS))] = "dormant"
    """`dormant` takes units whose `score`, over their layer's mean, is at most `tau`."""
    tau: Annotated[Float, used_with("select", "dormant")] = Field(0.1, ge=0)
    """τ, the threshold for `dormant`."""


class CbpSettings(UnitResetSettings):
    score: Annotated[str, OneOf(SCORES), _SCORED] = "utility"
    """What `top` and `bottom` rank by, as a bias-corrected running mean."""
    fraction: Annotated[Float, _RANKED] = Field(0.01, gt=0, le=1)
    """The share of each layer's mature units taken at each reset. The remainder is carried over."""
    maturity: Int = Field(5, ge=1)
    """The rounds that a new unit trains before it may be chosen."""
    decay: Annotated[Float, used_with("select", "top", "bottom")] = Field(0.9, ge=0, lt=1)
    """The running mean's decay per round."""
    transfer_mean: bool = False
    """Add a recycled unit's mean contribution to the next layer's bias."""

    @model_validator(mode="after")
    def _check_action(self) -> Self:
        if self.transfer_mean and self.action != "recycle":
            raise ValueError('transfer_mean needs action = "recycle", which is what removes the contribution')
        return self


class InterpolateSettings(UnitResetSettings):
    select: Annotated[str, OneOf(RANKINGS)] = "top"
    """Which units of each layer: the `top` or `bottom` ones by `score`, or `random` ones."""
    action: Annotated[str, OneOf(ACTIONS)] = "interpolate"
    """What happens to the chosen units."""


class ShrinkPerturbSettings(ScheduleSettings):
    shrink: Float = Field(0.8, ge=0, le=1)
    """p, which multiplies every parameter."""
    perturb: Float = Field(0.2, ge=0)
    """σ, the multiple of a fresh initialisation that is added."""


class ResetSettings(Section):
    name: Annotated[list[Annotated[str, OneOf(RESETS, importable=True)]], BeforeValidator(as_list)] = ["none"]
    """The reset, or a list of them, applied in order on the server after aggregation."""
    every: Every = None
    """Rounds between resets, or `task`. Unset: 1, but `task` for `interpolate`, `shrink-perturb` and `head` on a
    stream."""
    args: Annotated[dict[str, Any], used_with("name", PATH)] = {}
    """Keyword arguments for a reset given by path."""
    snr: SnrSettings = Field(default_factory=SnrSettings)
    redo: RedoSettings = Field(default_factory=RedoSettings)
    cbp: CbpSettings = Field(default_factory=CbpSettings)
    interpolate: InterpolateSettings = Field(default_factory=InterpolateSettings)
    shrink_perturb: ShrinkPerturbSettings = Field(default_factory=ShrinkPerturbSettings)
    head: ScheduleSettings = Field(default_factory=ScheduleSettings)

    @property
    def chosen(self) -> list[str]:
        return [name for name in self.name if name != "none"]

    @field_validator("name")
    @classmethod
    def _each_once(cls, names: list[str]) -> list[str]:
        if len(set(names)) < len(names):
            raise ValueError("names a reset twice")
        return names


class DiagnosticsSettings(Section):
    every: Int = Field(0, ge=0)
    """Measure every this many rounds; 0 never does."""
    examples: Annotated[Int, _MEASURED] = Field(1_000, ge=2, le=100_000)
    """The fixed training examples that everything is measured on."""
    dormant_tau: Annotated[Float, _MEASURED] = Field(0.1, ge=0)
    """A unit is dormant when its mean absolute activation, over its layer's mean, is at most this."""
    ranks: Annotated[list[Annotated[str, OneOf(RANKS)]], BeforeValidator(as_list), _MEASURED] = list(RANKS)
    """The effective ranks to measure. `curvature` needs at most 2,000 parameters in the last two layers."""
