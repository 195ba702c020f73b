"""A run as Python users get it: its record, with its model and its report. Importing this needs no PyTorch."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from fedalign.runs.record import BEST_FILE, RunRecord, read_run
from fedalign.util.objects import Given, lending

if TYPE_CHECKING:
    from torch import Tensor, nn

    from fedalign.runs.trained import Trained


@dataclass(frozen=True)
class Run(RunRecord):
    """The contents of a run folder, as `load_run` returns them.

    Attributes:
        path: The folder.
        config: The run's config, from `config.toml`.
        metrics: A dict for each line of `metrics.jsonl`.
        summary: The contents of `summary.json`.
    """

    _objects: dict[str, Given] = field(default_factory=dict, repr=False, compare=False)

    def _repr_html_(self) -> str:
        from fedalign.report.runs import build_page

        return build_page([self]).embedded()

    def model(self, *, best: bool = False) -> "nn.Module":
        """Build the model, on the CPU, with the run's final weights and in evaluation mode. No data is read.

        Args:
            best: Take the weights of the best validation round instead.
        """
        return self._load(best=best).model

    def predict(self, inputs: Any) -> "Tensor":
        """The final model's logits for `inputs`, which are prepared as the run's own were, as (examples, classes).

        In regression they are the predictions, in the label's units. For a language model they are those of the token
        that follows each text. In segmentation they are (examples, classes, height, width), and a model with one
        logit z gives (0, z). In generation the result is a list of texts.

        Args:
            inputs: For images, a file or folder, PIL images, or an array as the data held them. For a table, a file, a
                data frame, a mapping from columns to values, or an array. For text, a file, or a list of texts or of
                pairs; with `data.tokens`, a list of sequences of ids.
        """
        return self._trained.predict(inputs).outputs

    @cached_property
    def _trained(self) -> "Trained":
        return self._load()

    def _load(self, *, best: bool = False) -> "Trained":
        from fedalign.runs.trained import Trained

        with lending(self._objects):
            return Trained(self.path / BEST_FILE if best else self.path)


def load_run(path: str | os.PathLike[str]) -> Run:
    """Read the run folder at `path`. Raises InputError if it is not one, or has a later format."""
    return Run(**vars(read_run(path)))
