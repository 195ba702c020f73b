"""The table that `fedalign predict` writes."""

import re
from pathlib import Path

from fedalign.config import Overrides
from fedalign.data.text.tokenising import reader_of
from fedalign.errors import InputError
from fedalign.runs.trained import Trained
from fedalign.training.hardware import resolve_device

_NEGATIVE = re.compile(r"-[1-9][0-9]*")


def predicted_rows(run: Path, inputs: Path, overrides: Overrides, *, every_class: bool) -> list[dict[str, object]]:
    """For each of `inputs`: its place, its class, token or number, and the probability of that or of `every_class`."""
    trained = Trained(run, overrides)
    kept, device = trained.description, trained.config.engine.device
    if every_class and not kept.classes:
        raise InputError("--probabilities needs classes, and this model predicts a number or a token")
    # The run may have trained on a GPU that this machine lacks.
    trained.model.to(resolve_device(device if device == "cpu" else "auto"))
    found = trained.predict(inputs)
    if (broken := ~found.outputs.isfinite().any(1) | found.outputs.isnan().any(1)).any():
        raise InputError(f"the model gives no number for {found.kind} {found.places[int(broken.nonzero()[0])]}")
    rows: list[dict[str, object]] = [{found.kind: place} for place in found.places]
    if kept.outputs == 1:
        return [row | {"prediction": value} for row, [value] in zip(rows, found.outputs.tolist(), strict=True)]
    reader = reader_of(kept.tokens) if kept.tokens and not kept.classes and not trained.config.data.tokens else None
    for row, shares in zip(rows, found.outputs.softmax(1), strict=True):
        best = int(shares.argmax())
        # A token may be a line break, which is written as in Python.
        name = kept.classes[best] if kept.classes else repr(reader.spell(best))[1:-1] if reader else str(best)
        # A class such as -1 is a number to a spreadsheet, and needs no guard against formulae.
        row["prediction"] = int(name) if _NEGATIVE.fullmatch(name) else name
        row["probability"] = round(float(shares[best]), 6)
        if every_class:
            row |= {f"p({one})": round(share, 6) for one, share in zip(kept.classes, shares.tolist(), strict=True)}
    return rows
