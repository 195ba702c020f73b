"""Settings for what clients upload, and for clients that lag or lie."""

from typing import Annotated, Any

from pydantic import Field

from fedalign.config.base import PATH, Float, Int, OneOf, Section, used_with

# Each built-in codec's class in fedalign/codecs. Its arguments are the keys of [upload] with the same names.
CODECS = {"quantise": "quantise:Quantise", "top-k": "top_k:TopK"}
# The attacks that forge an update from the honest ones, each with its default strength.
FORGERIES = {"sign-flip": 1.0, "alie": 1.5}
ATTACKS = ("label-flip", *FORGERIES)


class UploadSettings(Section):
    name: Annotated[str, OneOf(("none", *CODECS), importable=True)] = "none"
    """The [codec](uploads.md) that compresses each client's update."""
    bits: Annotated[Int, used_with("name", "quantise", swappable=True)] = Field(2, ge=1, le=8)
    """For `quantise`: the bits sent for each entry."""
    share: Annotated[Float, used_with("name", "top-k", swappable=True)] = Field(0.01, gt=0, le=1)
    """For `top-k`: the share of the update's entries that is sent. Under a mask, of the free entries."""
    args: Annotated[dict[str, Any], used_with("name", PATH)] = {}
    """Keyword arguments for a codec given by path."""


class StragglerSettings(Section):
    share: Float = Field(0.0, ge=0, le=1)
    """The share of each round's clients that [take only a random part of their steps](uploads.md#stragglers)."""


class AttackSettings(Section):
    name: Annotated[str, OneOf(("none", *ATTACKS))] = "none"
    """What the [attackers](uploads.md#attacks) do."""
    share: Annotated[Float, used_with("name", *ATTACKS, swappable=True)] = Field(0.2, ge=0, le=1)
    """The share of all clients that attack, rounded to the nearest count. They are the same ones in every round."""
    strength: Annotated[Float | None, used_with("name", *FORGERIES, swappable=True)] = None
    """s: `sign-flip` sends −s·μ and `alie` sends μ + s·σ, from the honest updates' mean and deviation. Unset: 1 for
    `sign-flip`, 1.5 for `alie`."""
