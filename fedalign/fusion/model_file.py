"""What `fuse`, `star` and `export` record in a file of weights: the description and config needed to use them."""

import json
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from fedalign.config import Config, Overrides, dump_config, load_config
from fedalign.config.loading import parse_config
from fedalign.config.model import ModelSettings
from fedalign.data.description import METADATA_KEY, Description, parse_description
from fedalign.errors import InputError


def model_metadata(config: Config, description: Description) -> dict[str, str]:
    """The metadata of a safetensors file, which says how its model is built and what the model reads."""
    # Merged weights have their adapters folded in, and no longer need the weights that they started from.
    model = ModelSettings(
        **config.model.model_dump(exclude={"lora_rank", "lora_alpha", "lora_layers", "init", "new_head"})
    )
    # Only a stream needs the seed, from which a private run's noise may have followed.
    keys = ["rounds", "data", "partition", "stream", *(["seed"] if config.stream.name != "none" else [])]
    kept = {key: getattr(config, key) for key in keys}
    config = Config(model=model, **kept)
    # One entry holds both, since safetensors writes several in an order that changes from run to run.
    entry = json.loads(description.to_json()) | {"config": dump_config(config)}
    return {METADATA_KEY: json.dumps(entry)}


def config_in(path: Path) -> Config | None:
    """The config in the `model_metadata` of the file at `path`, or None for any other file."""
    text = None
    with suppress(SafetensorError, OSError, ValueError, AttributeError), safe_open(path, "pt") as file:
        text = json.loads((file.metadata() or {}).get(METADATA_KEY, "{}")).get("config")
    try:
        return parse_config(text) if text else None
    except (InputError, ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged, or from a later fedalign: {error}") from None


def read_model_file(path: Path, overrides: Overrides = ()) -> tuple[Config, Description]:
    """The config, with `overrides` applied, and the description of the fused or star model at `path`."""
    if (config := config_in(path)) is None:
        raise InputError(
            f"{path} does not say how its model is built and what it reads, or is damaged; name a run's folder, or a "
            ".safetensors file that `fedalign fuse` or `fedalign star` wrote"
        )
    with safe_open(path, "pt") as file:
        return load_config(config, overrides), parse_description(file.metadata()[METADATA_KEY], path)
