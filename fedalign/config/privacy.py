"""Settings for differential privacy."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fedalign.config.base import Float, Section, UsedIf, or_word

_Clip = Annotated[Annotated[Float, Field(gt=0)] | Literal["adaptive"], or_word("adaptive", "a norm above 0")]
_ON = UsedIf("epsilon", lambda table: table.is_on)
_ADAPTIVE = UsedIf("clip", lambda table: table.clip == "adaptive")


class PrivacySettings(Section):
    epsilon: Float | None = Field(None, gt=0, le=100)
    """Switches [differential privacy](privacy.md) on, with the least noise that keeps all the rounds within this ε.
    Needs the `privacy` extra."""
    noise_multiplier: Float | None = Field(None, ge=0.001, le=10_000)
    """Switches it on with this noise instead: the standard deviation on the clients' sum, as a multiple of the clip."""
    delta: Annotated[Float, _ON] = Field(1e-5, ge=1e-12, lt=1)
    """The δ at which ε is given. It must be at least 1e-9, and should be well under one over the number of clients."""
    clip: Annotated[_Clip, _ON] = 1.0
    """The largest L2 norm of a client's update. `adaptive` follows the clients' median norm."""
    initial_clip: Annotated[Float, _ON, _ADAPTIVE] = Field(0.1, gt=0)
    """For `adaptive`: the clip in round 1."""
    count_noise: Annotated[Float | None, _ON, _ADAPTIVE] = Field(None, gt=0)
    """For `adaptive`: the standard deviation of the noise on the count of unclipped clients. Unset: a twentieth of the
    expected cohort."""
    public_data: Annotated[bool, UsedIf("epsilon", lambda table: table.is_on, swappable=True)] = False
    """For simulation on public data: the noise and the cohorts follow from the seed, and the clients' figures are
    logged. ε then protects nobody, and says what the same run would spend on private data."""

    @property
    def is_on(self) -> bool:
        return self.epsilon is not None or self.noise_multiplier is not None

    @property
    def hides_clients(self) -> bool:
        """Whether the noise is secret, and nothing computed from clients outside the guarantee may be written."""
        return self.is_on and not self.public_data

    @model_validator(mode="after")
    def _one_of_the_two(self) -> Self:
        if self.epsilon is not None and self.noise_multiplier is not None:
            raise ValueError("epsilon and noise_multiplier each decide the other; set only one")
        return self
