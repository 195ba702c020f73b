"""`fedalign predict`: write a model's predictions for new inputs as CSV, or as masks."""

import re
import sys
import tempfile
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import compress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated

import typer

from fedalign.cli.options import SetOption
from fedalign.errors import InputError

if TYPE_CHECKING:
    from fedalign.runs.trained import Predictions, Trained

_ModelArgument = Annotated[
    Path, typer.Argument(metavar="MODEL", help="A run's folder, or a model that fuse or star wrote.")
]
_InputArgument = Annotated[
    Path,
    typer.Argument(metavar="INPUT", help="An image or a folder of them, a table, a text on each line, or an array."),
]
_OutOption = Annotated[
    Path | None,
    typer.Option(
        "--out", metavar="FILE.csv", help="The file to write, or a folder for masks. Default: standard output."
    ),
]
_AllOption = Annotated[bool, typer.Option("--probabilities", help="Add a column for each class's probability.")]
# A spreadsheet runs a cell that begins with one of these signs, unless the cell is a number or nothing but signs.
_FORMULA = re.compile(r"\s*[-+=@]")
_HARMLESS = re.compile(r"[-+]\d+(\.\d+)?|[-+]+|[=@]", re.ASCII)


def command(
    model: _ModelArgument,
    inputs: _InputArgument,
    out: _OutOption = None,
    probabilities: _AllOption = False,
    settings: SetOption = None,
) -> None:
    """Label new images, texts or rows with a run's model."""
    from fedalign.cli.merging.outputs import check_new, creating
    from fedalign.runs.trained import Trained
    from fedalign.training.hardware import resolve_device

    if out:
        check_new(out := out.expanduser())
    trained = Trained(model, settings or ())
    # The run may have trained on a GPU that this machine lacks.
    trained.model.to(resolve_device("cpu" if trained.config.engine.device == "cpu" else "auto"))
    if trained.description.task == "segmentation":
        if probabilities or not out or out.suffix.lower() == ".csv":
            raise InputError("this model predicts masks, so give a folder for them in --out, and no --probabilities")
        print(f"{out} holds {_write_masks(trained, inputs.expanduser(), out):,} mask(s).")
        return
    rows = _predicted_rows(trained, inputs, every_class=probabilities)
    if out:
        with creating(out) as scratch, scratch.open("wb") as file:
            count = _write(rows, file)
        print(f"{out} holds {count:,} prediction(s).")
        return
    # Nothing is printed before the last input is read, so that a bad row cannot leave a table that looks whole.
    with tempfile.TemporaryFile() as spool:
        _write(rows, spool)
        spool.seek(0)
        if sys.stdout.isatty():
            sys.stdout.writelines(_without_controls(line.decode()) for line in spool)
        else:
            sys.stdout.buffer.writelines(spool)
        sys.stdout.flush()


def _predicted_rows(trained: "Trained", inputs: Path, *, every_class: bool) -> Iterator[dict[str, object]]:
    """For each of `inputs`: its place, its prediction, and the probability of that or of `every_class`."""
    from fedalign.data.text.tokenising import reader_of
    from fedalign.training import objective_of

    kept = trained.description
    if every_class and not kept.classes:
        raise InputError("--probabilities needs classes, and this model predicts a number or a token")
    spells_tokens = kept.outputs > 1 and not kept.classes and not trained.config.data.tokens
    reader = reader_of(kept.tokens) if kept.tokens and spells_tokens else None

    def name_of(label: int) -> str:
        if reader:
            # A token may be a line break, which is written as in Python.
            return repr(reader.spell(label))[1:-1]
        return kept.classes[label] if kept.classes else str(label)

    for batch in trained.predict_in_batches(inputs):
        if kept.task == "generation":
            for place, answer in zip(batch.places, batch.outputs, strict=True):
                yield {batch.kind: place, "prediction": answer}
            continue
        _check_numbers(batch)
        if kept.outputs == 1:
            for place, [value] in zip(batch.places, batch.outputs.tolist(), strict=True):
                yield {batch.kind: place, "prediction": value}
            continue
        shares = objective_of(trained.model).probabilities(batch.outputs)
        highest, labels = shares.max(1)
        for row, (place, share, label) in enumerate(zip(batch.places, highest.tolist(), labels.tolist(), strict=True)):
            others = zip(kept.classes, shares[row].tolist(), strict=True) if every_class else ()
            columns = {f"p({name})": round(other, 6) for name, other in others}
            if kept.task == "multi-label":
                present = compress(kept.classes, (batch.outputs[row] > 0).tolist())
                yield {batch.kind: place, "prediction": "; ".join(present), **columns}
            else:
                yield {batch.kind: place, "prediction": name_of(label), "probability": round(share, 6), **columns}


def _check_numbers(batch: "Predictions") -> None:
    outputs = batch.outputs.flatten(1)
    if (broken := ~outputs.isfinite().any(1) | outputs.isnan().any(1)).any():
        raise InputError(f"the model gives no number for {batch.kind} {batch.places[int(broken.nonzero()[0])]}")


def _write_masks(trained: "Trained", inputs: Path, out: Path) -> int:
    """Write a PNG for each of `inputs` into the new folder `out`, and return how many there were.

    A mask holds the values that the training masks did. For an image file, it has that file's name and size.
    """
    import numpy as np
    from PIL import Image

    from fedalign.cli.merging.outputs import check_new, scratch_folder
    from fedalign.data.images.new_images import file_size

    values, count = np.array(trained.description.mask_values), 0
    values = values.astype(np.uint8 if values.max() < 2**8 else np.uint16)
    with scratch_folder(out) as scratch:
        for batch in trained.predict_in_batches(inputs):
            _check_numbers(batch)
            for place, classes in zip(batch.places, batch.outputs.max(1).indices.numpy(), strict=True):
                mask, name = Image.fromarray(values[classes]), Path(f"{place}.png")
                if isinstance(place, str):
                    mask = mask.resize(file_size(Path(place)), Image.Resampling.NEAREST)
                    name = Path(place).relative_to(inputs if inputs.is_dir() else inputs.parent).with_suffix(".png")
                if (file := scratch / "masks" / name).exists():
                    raise InputError(f"{place} and another image would both have the mask {name}; rename one of them")
                file.parent.mkdir(parents=True, exist_ok=True)
                mask.save(file)
                count += 1
        check_new(out)
        out.parent.mkdir(parents=True, exist_ok=True)
        (scratch / "masks").rename(out)
    return count


def _write(rows: Iterable[dict[str, object]], file: IO[bytes]) -> int:
    """Write `rows` under a header, as UTF-8, and return how many there were."""
    count = 0
    for count, row in enumerate(rows, start=1):
        for cells in (row.keys(), row.values()) if count == 1 else (row.values(),):
            file.write(f"{','.join(map(_cell, cells))}\n".encode(errors="backslashreplace"))
    return count


def _cell(value: object) -> str:
    """`value` as it is, but with an apostrophe before a formula. Python's CSV writer leaves a lone \\r unquoted."""
    if not isinstance(value, str):
        return str(value)
    text = f"'{value}" if _FORMULA.match(value) and not _HARMLESS.fullmatch(value) else value
    return '"' + text.replace('"', '""') + '"' if re.search(r'[,"\r\n]', text) else text


def _without_controls(line: str) -> str:
    """`line` without the characters that a terminal would act on."""
    return "".join(" " if unicodedata.category(one) == "Cc" and one != "\n" else one for one in line)
