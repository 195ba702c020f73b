"""Settings for the local methods."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from fedalign.config.base import PATH, Float, Int, OneOf, Section, as_list, used_with

# Each built-in method's class in fedalign/methods. Its arguments, if any, are its table in `LocalSettings`.
METHOD_CLASSES = {
    "logit-adjust": "logit_adjust:LogitAdjust",
    "centre": "centre:Centre",
    "ntd": "ntd:NotTrueDistillation",
    "sam": "sam:SharpnessAware",
    "fedacg": "fedacg:FedACG",
    "ffa-lora": "lora.ffa_lora:FfaLora",
    "rolora": "lora.rolora:RoLora",
    "flexlora": "lora.flexlora:FlexLora",
    "fedrot": "lora.fedrot:FedRot",
    "fedprox": "fedprox:FedProx",
    "scaffold": "scaffold:Scaffold",
    "feddyn": "feddyn:FedDyn",
    "fednova": "fednova:FedNova",
    "moon": "moon:Moon",
    "ditto": "ditto:Ditto",
    "fedrep": "fedrep:FedRep",
    "fedbabu": "fedbabu:FedBABU",
    "fine-tune": "fedbabu:FineTune",
    "l2": "l2:L2",
    "l2-init": "l2_init:L2Init",
    "wasserstein": "wasserstein:Wasserstein",
}
LOCAL_METHODS = ("none", *METHOD_CLASSES)
CORRECTIONS = ("fedprox", "scaffold", "feddyn")
REGULARIZERS = ("l2", "l2-init", "wasserstein")
PERSONAL_METHODS = ("ditto", "fedrep", "fedbabu", "fine-tune")


class LogitAdjustSettings(Section):
    tau: Float = Field(1.0, ge=0)
    """τ: training adds τ times the logarithm of the client's share of each class to the logits."""
    smoothing: Float = Field(0.01, gt=0)
    """Examples added to each class's count, so that an absent class has a share."""


class CentreSettings(Section):
    weights: bool | None = None
    """Whether to centre the first weights too, and not only the gradients. Unset: those drawn at random, and none
    that were loaded. With `model.init`, none at all."""
    exclude: Annotated[list[str], BeforeValidator(as_list)] = []
    """Layers to leave alone besides the classifier, by name or `*` pattern."""


class NtdSettings(Section):
    beta: Float = Field(1.0, ge=0)
    """β, the weight of the divergence from the global model."""
    temperature: Float = Field(1.0, gt=0)
    """Divides both models' logits."""


class SamSettings(Section):
    rho: Float = Field(0.05, ge=0)
    """ρ, the distance at which the gradient is taken."""


class FedAcgSettings(Section):
    momentum: Float = Field(0.85, ge=0, lt=1)
    """λ, the server's momentum, by which clients look ahead."""
    mu: Float = Field(0.01, ge=0)
    """The strength of the proximal term to the look-ahead."""


class FedRotSettings(Section):
    strength: Float = Field(1.0, ge=0, le=1)
    """λ, how far an adapter is turned towards the global one. 0 is plain LoRA."""


class FedProxSettings(Section):
    mu: Float = Field(0.01, ge=0)
    """μ, the strength of the proximal term."""


class FedDynSettings(Section):
    alpha: Float = Field(0.01, gt=0)
    """α, the strength of the dynamic regulariser."""


class MoonSettings(Section):
    mu: Float = Field(1.0, ge=0)
    """μ, the weight of the contrastive loss."""
    temperature: Float = Field(0.5, gt=0)
    """Divides the cosines."""


class DittoSettings(Section):
    strength: Float = Field(1.0, ge=0)
    """λ, the pull of a client's own model towards the global one. With 0 it trains alone."""


class FedRepSettings(Section):
    head_epochs: Int = Field(1, ge=1)
    """Passes over a client's data that train its own classifier, before the round's steps train the rest."""


class FineTuneSettings(Section):
    epochs: Int = Field(5, ge=1)
    """Passes over a client's data that fine-tune the global model, each time that the client is scored."""
    lr: Float | None = Field(None, gt=0)
    """The learning rate of that fine-tuning. Unset: `client.lr`."""


class PenaltySettings(Section):
    strength: Float = Field(1e-3, ge=0)
    """The penalty's λ."""
    layers: Annotated[list[str], BeforeValidator(as_list)] = []
    """Penalise only these layers or parameters, by name or `*` pattern. Empty: all."""
    gains: bool = True
    """If false, leave out the gains of normalisation layers."""


class LocalSettings(Section):
    name: Annotated[list[Annotated[str, OneOf(LOCAL_METHODS, importable=True)]], BeforeValidator(as_list)] = ["none"]
    """A [local method](local-methods.md), or a list of them. They apply in order."""
    args: Annotated[dict[str, Any], used_with("name", PATH)] = {}
    """Keyword arguments for the methods given by path. Each gets those that it takes."""
    personal: Annotated[bool, used_with("name", PATH)] = False
    """A method given by path has `personalise` or `keeps_local`, so the run is judged by the clients' own models."""
    logit_adjust: LogitAdjustSettings = Field(default_factory=LogitAdjustSettings)
    centre: CentreSettings = Field(default_factory=CentreSettings)
    ntd: NtdSettings = Field(default_factory=NtdSettings)
    sam: SamSettings = Field(default_factory=SamSettings)
    fedacg: FedAcgSettings = Field(default_factory=FedAcgSettings)
    fedrot: FedRotSettings = Field(default_factory=FedRotSettings)
    fedprox: FedProxSettings = Field(default_factory=FedProxSettings)
    feddyn: FedDynSettings = Field(default_factory=FedDynSettings)
    moon: MoonSettings = Field(default_factory=MoonSettings)
    ditto: DittoSettings = Field(default_factory=DittoSettings)
    fedrep: FedRepSettings = Field(default_factory=FedRepSettings)
    fedbabu: FineTuneSettings = Field(default_factory=FineTuneSettings)
    fine_tune: FineTuneSettings = Field(default_factory=FineTuneSettings)
    l2: PenaltySettings = Field(default_factory=PenaltySettings)
    l2_init: PenaltySettings = Field(default_factory=PenaltySettings)
    wasserstein: PenaltySettings = Field(default_factory=PenaltySettings)

    @property
    def chosen(self) -> list[str]:
        return [name for name in self.name if name != "none"]

    @property
    def is_personal(self) -> bool:
        """Whether a method gives each client a model of its own. A saved run can tell without the user's code."""
        return any(name in PERSONAL_METHODS or (self.personal and ":" in name) for name in self.name)

    @field_validator("name")
    @classmethod
    def _each_once(cls, names: list[str]) -> list[str]:
        if len(set(names)) < len(names):
            raise ValueError("names a method twice")
        return names
