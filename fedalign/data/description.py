"""What a model's inputs and logits stand for. A run keeps this, so that its weights can be used without its data."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError, model_validator

from fedalign.data.federation import Federation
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
        task: The run's `data.task`.
        classes: The name of each logit, in the run's last task. Empty if they are tokens or a number.
        outputs, input_shape: The number of logits, and the shape of one input.
        mask_values: In segmentation, the value of each class in the training masks.
        tokens, images, table: Whichever apply to the data.
    """

    fedalign: Literal[1] = 1
    task: str = "classification"
    classes: list[str] = []
    outputs: int = 0
    input_shape: tuple[int, ...] = ()
    mask_values: list[int] | None = None
    tokens: Tokens | None = None
    images: StoredImages | None = None
    table: TableSchema | None = None

    @model_validator(mode="after")
    def _one_output_is_a_number(self) -> "Description":
        self.task = "regression" if self.outputs == 1 and not (self.tokens and self.tokens.has_targets) else self.task
        return self

    @classmethod
    def of(cls, federation: Federation, rounds: int) -> "Description":
        """Describe a model that has trained on `federation` for so many `rounds`."""
        data, images = federation.data, None
        if recipe := data.batcher.recipe:
            are_bytes = data.examples("train").images.are_bytes
            images = StoredImages(shape=data.batcher.stored_shape, are_bytes=are_bytes, settings=recipe)
        has_classes = not data.predicts_tokens and federation.num_classes > 1
        return cls(
            task=data.task,
            classes=federation.class_names(federation.task_of(rounds)) if has_classes else [],
            outputs=federation.num_classes,
            input_shape=data.input_shape,
            mask_values=data.mask_values or None,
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
    return parse_description(text, file) if METADATA_KEY.encode() in text else None


def parse_description(text: str | bytes, file: Path) -> Description:
    """The description in `text`, which came from `file`."""
    try:
        return Description.model_validate_json(text)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise InputError(f"{file} is damaged, or from a later fedalign: {place} {problem['msg']}") from None
