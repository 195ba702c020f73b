"""Find what a checkpoint was trained with, and refuse one that another config would read as a different function."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from fedalign.config import Config
from fedalign.config.model import HUBS, ModelSettings
from fedalign.data.description import Description
from fedalign.data.text.tokenising import Tokeniser, reader_of
from fedalign.data.text.tokens import Tokens
from fedalign.errors import InputError
from fedalign.fusion.model_file import config_in
from fedalign.fusion.states import State
from fedalign.models.checkpoints.files import checkpoint_file, description_with, run_folder_of
from fedalign.models.checkpoints.loading import BASE_FOLDER
from fedalign.models.libraries import loading
from fedalign.models.origin import probe
from fedalign.models.pretrained import data_settings
from fedalign.neurons.permuting import outputs_of
from fedalign.report.text import printable, show
from fedalign.runs.model_files import check_model_files
from fedalign.runs.moved import load_moved
from fedalign.runs.record import CONFIG_FILE, read_run
from fedalign.util.objects import PREFIX

_TRAINING_ONLY = {"init", "new_head", "dropout", "lora_rank", "lora_alpha", "lora_layers"}
_LIBRARY_NOTES = {"_name_or_path", "architectures", "dtype", "id2label", "label2id", "problem_type", "use_cache"}
_IMAGE_DEFAULTS = {"bgr": False, "interpolation": "bilinear"}
_TOKENISER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json")
# Tokenisers with one vocabulary can still differ in case, accents, digits and spaces.
_AWKWARD_TEXT = "The CAFÉ's  2,048 naïve users\n(e.g. 北京) re-ran it!"


@dataclass(frozen=True)
class SavedModel:
    """A checkpoint, and whatever is recorded with it.

    Attributes:
        description: What its inputs and logits stand for. The parts that are not recorded are empty.
        run: The folder of the run that trained it.
        config: The config of that run, or the config that a fused file or an exported state dict records.
        library_folder: Its folder, if transformers or timm saved it with their own config.
    """

    name: str
    path: Path
    description: Description
    run: Path | None
    config: Config | None
    library_folder: Path | None

    @classmethod
    def at(cls, given: Path | str) -> "SavedModel":
        path = Path(given).expanduser()
        run = run_folder_of(path.absolute())
        if run and (path.is_dir() or path.name == "model.safetensors"):
            check_model_files(read_run(run))
        folder = path.parent if path.name.startswith(("model.", "pytorch_model.")) else path
        if run or (path / CONFIG_FILE).is_file():
            config: Config | None = load_moved(run or path)
        else:
            config = config_in(checkpoint_file(path)) or config_in(checkpoint_file(path / BASE_FOLDER))
        library_folder = folder if (folder / "config.json").is_file() else None
        return cls(printable(str(given)), path, description_with(path) or Description(), run, config, library_folder)


def check_inputs(saved: SavedModel, config: Config, shared: Description) -> None:
    """Refuse `saved` if its inputs differ from those of `config` and `shared` in a way that no weights can undo."""
    theirs = saved.description
    if saved.config and (stream := _stream_of(saved.config)) != _stream_of(config):
        raise InputError(f"{saved.name} was trained with {stream}, but is read with {_stream_of(config)}")
    if theirs.input_shape and theirs.task != shared.task:
        raise InputError(f'{saved.name} was trained with data.task = "{theirs.task}", but is read with "{shared.task}"')
    if theirs.input_shape and _inputs_of(theirs) != _inputs_of(shared):
        raise InputError(
            f"{saved.name} was trained on {_inputs_of(theirs)}, but is read with {_inputs_of(shared)}; train and read "
            "all the models with the same data.name, data.mean and data.std"
        )
    if theirs.images and shared.images:
        # `converted` deals with the means and deviations. A `resize` or `channels` may leave the shape as it is.
        ours, own = _IMAGE_DEFAULTS | shared.images.settings, _IMAGE_DEFAULTS | theirs.images.settings
        is_same_shape = theirs.input_shape == shared.input_shape
        passed_over = {"mean", "std", "resize", "channels"} if is_same_shape else {"mean", "std"}
        _refuse(saved, _differences("data.", own, ours, passed_over))
        if not is_same_shape:
            raise InputError(f"{saved.name} takes images of shape {theirs.input_shape}, not {shared.input_shape}")
    elif shared.images and saved.library_folder and config.model.name in HUBS:
        _check_processor(saved, config, shared.images.settings)
    if theirs.tokens and shared.tokens and theirs.tokens.longest and shared.tokens.longest:
        lengths = theirs.tokens.longest, shared.tokens.longest
        if lengths[0] != lengths[1] and shared.input_shape[0] >= min(lengths):
            raise InputError(f"{saved.name} cuts texts to {lengths[0]} tokens, not {lengths[1]}; see data.context")
    if theirs.tokens and shared.tokens and theirs.tokens.prompt_format != shared.tokens.prompt_format:
        _refuse(saved, [f'data.prompt_format = "{theirs.tokens.prompt_format}", not "{shared.tokens.prompt_format}"'])


def check_architecture(
    saved: SavedModel,
    settings: ModelSettings,
    model: nn.Module,
    state: State,
    build: Callable[[ModelSettings], nn.Module],
) -> None:
    """Refuse `saved` if its weights, `state`, compute another function in its own architecture than in `model`.

    `settings` made `model`, and `build` makes a model of the same shapes from other settings.
    """
    theirs, differences = settings, []
    # A module that was given from Python cannot be built again, so only its tensors' names and shapes are known.
    if saved.config and not saved.config.model.name.startswith(PREFIX):
        theirs = saved.config.model
        differences = _differences("model.", theirs.model_dump(), settings.model_dump(), _TRAINING_ONLY)
        if ":" in theirs.name and (theirs.name != settings.name or not saved.run):
            # Only the user's own config chooses what code runs.
            _refuse(saved, differences)
    elif saved.library_folder and settings.name in HUBS and not _is_pretrained(saved.library_folder, settings):
        theirs = settings.model_copy(update={"pretrained": str(saved.library_folder), "args": {}})
        differences = _library_differences(theirs, model)
    if not differences:
        return
    with suppress(InputError, RuntimeError):
        own, inputs = build(theirs), probe(model)
        own.load_state_dict(state)
        expected, found = outputs_of(own, state, inputs), outputs_of(model, state, inputs)
        if torch.allclose(expected, found, rtol=0, atol=1e-5 * float(expected.nan_to_num(0, 0, 0).abs().max())):
            return
    _refuse(saved, differences)


def token_order(saved: SavedModel, tokens: Tokens | None) -> list[int] | None:
    """For each id of `tokens`, the id that `saved` has for the same token, or None if no id differs.

    A tokeniser that has other tokens, or that splits text in another way, is refused.
    """
    if not (tokens and tokens.tokenizer and (own := _tokeniser_of(saved, tokens))):
        return None
    ours: Any = reader_of(tokens)
    their_ids, our_ids = own.library.get_vocab(), ours.library.get_vocab()
    if odd := their_ids.keys() ^ our_ids.keys():
        raise InputError(f"{saved.name} has another tokeniser than {tokens.tokenizer}: only one has {min(odd)!r}")
    order = list(range(max(our_ids.values()) + 1))
    for token, place in our_ids.items():
        order[place] = their_ids[token]
    for text in (_AWKWARD_TEXT, ours.library.decode(sorted(our_ids.values())[:: max(1, len(our_ids) // 200)]).title()):
        if [order[one] for one in ours.library(text)["input_ids"]] != own.library(text)["input_ids"]:
            raise InputError(f"{saved.name} has a tokeniser that splits text in another way than {tokens.tokenizer}")
    return None if their_ids == our_ids else order


def _tokeniser_of(saved: SavedModel, shared: Tokens) -> Any:
    """The tokeniser of `saved`, unless it is that of `shared` or is not at hand."""
    if own := saved.description.tokens:
        # `load_checkpoint` compares the recorded vocabulary, even where the tokeniser itself is gone.
        with suppress(InputError):
            return reader_of(own) if own.tokenizer not in (None, shared.tokenizer) else None
        return None
    folder = saved.path if saved.path.is_dir() else saved.library_folder
    return Tokeniser(str(folder)) if folder and any((folder / name).is_file() for name in _TOKENISER_FILES) else None


def _stream_of(config: Config) -> str:
    """The settings that decide how a stream rearranges inputs or labels."""
    if config.stream.name in ("none", "noisy"):
        return "stream.name = none"
    return f"stream.name = {config.stream.name} and seed = {config.seed}"


def _inputs_of(description: Description) -> str:
    """The kind of the inputs. An array of vectors is scaled as a table is, or under `data.mean` as images are."""
    if description.table and description.table.features:
        return "columns that are scaled one by one"
    return "tokens" if description.tokens else "arrays or images that are scaled as a whole"


def _is_pretrained(folder: Path, settings: ModelSettings) -> bool:
    return folder.resolve() == Path(str(settings.pretrained)).resolve()


def _library_differences(theirs: ModelSettings, model: Any) -> list[str]:
    """How the library's config in the folder that `theirs` names differs from that of `model`."""
    if theirs.name == "timm":
        return ["the architecture in its config.json, which is not that of model.pretrained"]
    with loading(theirs.name, theirs.pretrained, "config") as name:
        from transformers import AutoConfig

        own = AutoConfig.from_pretrained(name, trust_remote_code=False)
    return _differences("", own.to_dict(), model.config.to_dict(), _LIBRARY_NOTES)


def _check_processor(saved: SavedModel, config: Config, ours: Mapping[str, Any]) -> None:
    """Refuse a library's folder whose own image preprocessing differs from `ours` in what `config` leaves unset."""
    folder = Path(str(saved.library_folder))
    if config.model.name == "timm" or (folder / "preprocessor_config.json").is_file():
        model = config.model.model_copy(update={"pretrained": str(folder), "args": {}})
        own = data_settings(config.model_copy(update={"model": model})).model_dump(include=set(ours), exclude_none=True)
        passed_over = ours.keys() - own.keys()
        for key in {"mean", "std"} & own.keys():
            if not config.data.normalize or (len(own[key]) in (1, len(ours[key])) and np.allclose(own[key], ours[key])):
                passed_over.add(key)
        _refuse(saved, _differences("data.", own, ours, passed_over))


def _differences(prefix: str, theirs: Mapping[str, Any], ours: Mapping[str, Any], passed_over: set[str]) -> list[str]:
    keys = [key for key in sorted((theirs.keys() | ours.keys()) - passed_over) if theirs.get(key) != ours.get(key)]
    # The values of `model.args` may hold an access token.
    return [
        f"other {prefix}args"
        if key == "args"
        else f"{prefix}{key} = {show(theirs.get(key))}, not {show(ours.get(key))}"
        for key in keys
    ]


def _refuse(saved: SavedModel, differences: list[str]) -> None:
    if differences:
        raise InputError(
            f"{saved.name} was trained with {printable('; '.join(differences))}. Its weights would compute something "
            "else as --config and the other models have it"
        )
