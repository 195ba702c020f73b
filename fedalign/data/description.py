"""What a model's inputs and logits stand for. A run keeps this, so that its weights can be used without its data."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open

from fedalign.config import Config, load_config
from fedalign.config.data import TEXTS
from fedalign.data.dataset import load_data
from fedalign.data.federation import Federation
from fedalign.data.partitions.split_file import with_split_digest
from fedalign.data.tables.schema import TableSchema
from fedalign.data.text.tokens import Tokens
from fedalign.errors import InputError

DESCRIPTION_FILE = "model.json"
METADATA_KEY = "fedalign"


class StoredImages(BaseModel):
    """The (channels, height, width) of the images that a model trained on, and the `data` keys that prepared them."""

    shape: tuple[int, int, int]
    are_bytes: bool
    settings: dict[str, Any]


class Description(BaseModel, defer_build=True):
    """The content of `model.json`.

    Attributes:
        fedalign: The version of this format.
        classes: The name of each logit, in the run's last task. Empty if they are tokens or a number.
        outputs, input_shape: The number of logits, and the shape of one input.
        tokens, images, table: Whichever apply to the data.
    """

    fedalign: Literal[1] = 1
    classes: list[str] = []
    outputs: int = 0
    input_shape: tuple[int, ...] = ()
    tokens: Tokens | None = None
    images: StoredImages | None = None
    table: TableSchema | None = None

    @classmethod
    def of(cls, federation: Federation, rounds: int) -> "Description":
        """For a model that has trained on `federation` for so many `rounds`."""
        data, images = federation.data, None
        if recipe := data.batcher.recipe:
            are_bytes = data.examples("train").images.on(torch.device("cpu")).dtype == torch.uint8
            images = StoredImages(shape=data.batcher.stored_shape, are_bytes=are_bytes, settings=recipe)
        has_classes = not data.predicts_tokens and federation.num_classes > 1
        return cls(
            classes=federation.class_names(federation.task_of(rounds)) if has_classes else [],
            outputs=federation.num_classes,
            input_shape=data.input_shape,
            tokens=data.tokens,
            images=images,
            table=data.schema,
        )

    def to_json(self) -> str:
        return json.dumps(self.model_dump(mode="json", exclude_none=True), indent=2) + "\n"


def read_description(folder: Path) -> Description | None:
    """The `model.json` in `folder`, unless there is none or it is another program's."""
    file = folder / DESCRIPTION_FILE
    text = file.read_bytes() if file.is_file() else b""
    return _parsed(text, file) if METADATA_KEY.encode() in text else None


def run_folder_of(path: Path) -> Path | None:
    """The run that `path` is, or whose model or client model it is."""
    folder = path if path.is_dir() else path.parent.parent if path.parent.name == "clients" else path.parent
    is_own = path.is_dir() or path.parent != folder or path.name in ("model.safetensors", "ema.safetensors")
    return folder if is_own and (folder / "config.toml").is_file() and (folder / "summary.json").is_file() else None


def description_with(path: Path) -> Description | None:
    """As much as is known of the checkpoint at `path`: from its own metadata, its run, or its library's config."""
    path = path.expanduser().absolute()
    with suppress(SafetensorError, OSError), safe_open(path, "pt") as file:
        if text := (file.metadata() or {}).get(METADATA_KEY):
            return _parsed(text, path)
    if run := run_folder_of(path):
        return read_description(run) or _of_older_run(run)
    if not path.is_dir() and not path.name.startswith(("model.", "pytorch_model.", "adapter_")):
        return None
    folder = path if path.is_dir() else path.parent
    return read_description(folder) or _of_library_folder(folder)


def _parsed(text: str | bytes, file: Path) -> Description:
    try:
        return Description.model_validate_json(text)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise InputError(f"{file} is damaged, or from a later fedalign: {place} {problem['msg']}") from None


def _of_older_run(folder: Path) -> Description | None:
    """A run with no `model.json` has its classes in its partition, and its alphabet only in its text."""
    with suppress(InputError, OSError, ValueError, KeyError):
        config: Config = load_config(folder / "config.toml", {"data.legacy": True})
        if config.data.name not in TEXTS:
            classes = json.loads((folder / "partition.json").read_bytes())["classes"]
            return Description(classes=classes if config.stream.name == "none" else [])
        if config.model.name != "huggingface":
            data, summary = load_data(config.data), json.loads((folder / "summary.json").read_bytes())
            if with_split_digest(data.fingerprint, config.partition, data) == summary["data_fingerprint"]:
                return Description(tokens=data.tokens)
    return None


def _of_library_folder(folder: Path) -> Description | None:
    with suppress(OSError, ValueError, AttributeError):
        config = json.loads((folder / "config.json").read_bytes())
        names = config.get("id2label") or config.get("label_names")
        if names:
            return Description(
                classes=[names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else names
            )
    return None
