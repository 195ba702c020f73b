"""The named metrics of generated answers. Importing this takes seconds, as torchmetrics does."""

from functools import partial
from typing import Any

from torch import Tensor
from torchmetrics.text import CHRFScore, ROUGEScore, SacreBLEUScore


class RougeL(ROUGEScore):
    """The mean F-measure of ROUGE-L. Words are runs of letters and digits, in any script and any case."""

    def __init__(self) -> None:
        super().__init__(rouge_keys="rougeL", normalizer=_words_only)

    def compute(self) -> Tensor:  # type: ignore[override]
        return super().compute()["rougeL_fmeasure"]


def _words_only(text: str) -> str:
    # torchmetrics' own would drop every letter outside a to z.
    return "".join(letter if letter.isalnum() else " " for letter in text.lower())


# torchmetrics' default for chrF counts pairs of words too, which is chrF++.
TEXT_METRIC_CLASSES: dict[str, Any] = {
    "rouge-l": RougeL,
    "bleu": SacreBLEUScore,
    "chrf": partial(CHRFScore, n_word_order=0),
}
