"""Settings for resets and diagnostics."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from fedalign.config.base import Int, OneOf, Section, as_list

RESETS = ("none", "snr", "redo", "cbp", "interpolate", "shrink-perturb", "head")


class ResetSettings(Section):
    name: Annotated[list[Annotated[str, OneOf(RESETS, importable=True)]], BeforeValidator(as_list)] = ["none"]
    """The reset, or a list of them, applied in order on the server after aggregation."""


class DiagnosticsSettings(Section):
    every: Int = Field(0, ge=0)
    """Measure every this many rounds; 0 never does."""
