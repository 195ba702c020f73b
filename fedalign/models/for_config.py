"""The data and the model of a config, fitted to each other and to any weights that it starts from."""

from pathlib import Path

from torch import nn

from fedalign.config import Config
from fedalign.data import Data, Federation, load_data
from fedalign.data.description import Description
from fedalign.models.build import build_model
from fedalign.models.checkpoints.descriptions import description_with
from fedalign.models.origin import origin_of
from fedalign.models.pretrained import data_settings

_STREAMS_THAT_KEEP_CLASSES = ("none", "permuted", "noisy")


def init_description(config: Config) -> Description | None:
    """What is known of the weights that `config` starts from. A new head leaves a table's labels to be read afresh."""
    description = description_with(Path(config.model.init)) if config.model.init else None
    if description and description.table and config.model.new_head:
        description.table = description.table.model_copy(update={"classes": [], "target": None})
    return description


def data_for(config: Config, description: Description | None) -> Data:
    """The data of `config`, with the alphabet or the columns that `description` gives."""
    settings = data_settings(config)
    if description and description.tokens and not settings.alphabet:
        settings = settings.model_copy(update={"alphabet": description.tokens.alphabet})
    return load_data(settings, description.table if description else None)


def model_for(config: Config, federation: Federation) -> nn.Module:
    """The model of `config` for the data of `federation`, with fresh weights from the global generator."""
    data = federation.data
    classes = data.classes if config.stream.name in _STREAMS_THAT_KEEP_CLASSES and not data.predicts_tokens else None
    model = build_model(config.model, data.input_shape, federation.num_classes, data.tokens, classes=classes)
    origin_of(model).is_alphabet_given = bool(config.data.alphabet)
    return model
