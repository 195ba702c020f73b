"""Have a model's own library write it, with its labels and preprocessing, and check what the library reads back."""

import copy
import json
import re
import warnings
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from fedalign.config.model import ModelSettings
from fedalign.data.description import DESCRIPTION_FILE, Description
from fedalign.data.text.tokenising import Tokeniser, reader_of
from fedalign.errors import InputError
from fedalign.models.build import build_model
from fedalign.models.checkpoints.loading import BASE_FOLDER
from fedalign.models.generation import pair_arguments
from fedalign.models.libraries import is_transformers, quiet_transformers, source_args
from fedalign.models.lora import ADAPTER, adapted_layers, unloaded
from fedalign.models.origin import origin_of, probe
from fedalign.models.processors import processor_like, repeats
from fedalign.neurons.permuting import same_outputs
from fedalign.seeding import seeded_globals
from fedalign.training import objective_of
from fedalign.training.generation import end_tokens, prompt_reader
from fedalign.training.objectives import OneLogit

_USE_MERGE = "export it with --merge"
_PROBLEM_TYPES = {
    "classification": "single_label_classification",
    "multi-label": "multi_label_classification",
    "regression": "regression",
}
_PLAIN_TEMPLATE = (
    "{% for turn in messages %}{{ turn.content }}{{ eos_token if turn.role == 'assistant' else '\\n' }}{% endfor %}"
)
_LOADING_ERRORS = (ValueError, TypeError, LookupError, RuntimeError)


def save_model(
    model: Any,
    settings: ModelSettings,
    description: Description,
    folder: Path,
    final: Path,
    metadata: dict[str, str],
    *,
    merge: bool,
) -> str:
    """Write `model`, which is used up, into `folder`, and say what was written. `folder` will be renamed `final`.

    A plain state dict gets the `metadata`, since no library's config says how its model is built.
    """
    (folder / DESCRIPTION_FILE).write_text(description.to_json(), encoding="utf-8")
    remark = ""
    if description.tokens and description.tokens.tokenizer:
        _save_tokeniser(model, folder, description)
    elif description.images and settings.name == "huggingface":
        processor = description.images.are_bytes and processor_like(
            settings, description.images.settings, description.input_shape
        )
        if processor:
            processor.save_pretrained(folder)
        else:
            remark = ". No image processor prepares inputs as this run did, so follow the images in model.json"
    check = _LogitsCheck(model, description)
    adapter = _Adapter(model, description) if settings.lora_rank and not merge else None
    if settings.lora_rank:
        del unloaded(model, merge=merge).peft_config
    if adapter is None:
        reloaded = _saved_and_reloaded(model, folder, settings, description, metadata)
        check.compare(reloaded, "the exported model", "nothing was written")
        return f"the model, with its adapters merged in{remark}" if settings.lora_rank else f"the model{remark}"
    if found := adapter.pretrained_base(model, settings, folder / BASE_FOLDER):
        base, name, revision = found
    else:
        base = _saved_and_reloaded(model, folder / BASE_FOLDER, settings, description, metadata)
        name, revision = str(final / BASE_FOLDER), None
    check.compare(adapter.saved_and_reloaded(model, folder, base, name, revision), "peft's adapter", _USE_MERGE)
    return f"a peft adapter for {name}{remark}"


class _LogitsCheck:
    """The logits of a run's `model` for a made-up input, which its export must repeat."""

    def __init__(self, model: nn.Module, description: Description) -> None:
        self._inputs, self._objective = probe(model)[:1], objective_of(model)
        self._tokens = description.tokens if is_transformers(model) else None
        self._expected = self._logits(model)

    def compare(self, reloaded: nn.Module, what: str, advice: str) -> None:
        if not same_outputs(self._expected, self._logits(reloaded)):
            raise InputError(f"{what} does not repeat the run's logits when it is loaded again; {advice}")

    @torch.no_grad()
    def _logits(self, model: Any) -> Tensor:
        if self._tokens and self._tokens.is_encoder_decoder:
            return model.eval()(**pair_arguments(self._inputs)).logits
        if self._tokens:
            return model.eval()(input_ids=self._inputs % self._tokens.vocabulary).logits
        return self._objective.logits(model.eval()(self._inputs.clone()))


def _saved_and_reloaded(
    model: Any, folder: Path, settings: ModelSettings, description: Description, metadata: dict[str, str]
) -> nn.Module:
    """Write `model`, which has no adapters, as transformers or timm would, or else as a state dict. Then load it."""
    folder.mkdir(exist_ok=True)
    try:
        with seeded_globals(0, "export"):
            if is_transformers(model):
                return _through_transformers(model, folder, description)
            if settings.name == "timm":
                return _through_timm(model, folder, settings, description)
            return _through_state_dict(model, folder, settings, description, metadata)
    except InputError:
        raise
    except _LOADING_ERRORS as error:
        raise InputError(f"the model's library cannot save it and load it again: {error}") from error


def _through_transformers(model: Any, folder: Path, description: Description) -> nn.Module:
    _complete_config(model, description)
    with quiet_transformers():
        model.save_pretrained(folder)
        reloaded, report = type(model).from_pretrained(folder, output_loading_info=True)
    # One input need not reach every weight, as with experts.
    if report["missing_keys"]:
        raise InputError(f"transformers does not find {min(report['missing_keys'])} in the export; nothing was written")
    return reloaded


def _through_timm(model: Any, folder: Path, settings: ModelSettings, description: Description) -> nn.Module:
    import timm
    from timm.models._hub import save_for_hf

    assert description.images
    ours = description.images.settings
    stale = ("test_input_size", "test_crop_pct", "label_names", "label_descriptions")
    model.pretrained_cfg = {key: value for key, value in model.pretrained_cfg.items() if key not in stale} | {
        "input_size": description.input_shape,
        "num_classes": description.outputs,
        "mean": ours["mean"],
        "std": ours["std"],
        "interpolation": ours.get("interpolation", "bilinear"),
        "crop_pct": ours.get("centre_crop", 1.0),
        "crop_mode": "center" if ours.get("keep_aspect") else "squash",
    }
    args = {key: value for key, value in settings.args.items() if key not in ("pretrained", *source_args(settings))}
    save_for_hf(model, str(folder), {"label_names": description.classes or None}, args, safe_serialization=True)
    reloaded = timm.create_model(f"local-dir:{folder}", pretrained=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(reloaded))
    if (
        description.images.are_bytes
        and description.input_shape[0] in (1, 3)
        and not repeats(transform, ours, description.input_shape)
    ):
        raise InputError(
            "timm's transform cannot prepare images as this run did, since it has no record of data.bgr or "
            "data.crop_rounding; use fedalign predict"
        )
    return reloaded


def _through_state_dict(
    model: nn.Module, folder: Path, settings: ModelSettings, description: Description, metadata: dict[str, str]
) -> nn.Module:
    state = {name: one.clone(memory_format=torch.contiguous_format) for name, one in model.state_dict().items()}
    safetensors.torch.save_file(state, folder / "model.safetensors", metadata)
    reloaded = build_model(
        settings.model_copy(update={"lora_rank": None}),
        description.input_shape,
        description.outputs,
        description.tokens,
        task=description.task,
    )
    reloaded.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
    return reloaded


def _save_tokeniser(model: Any, folder: Path, description: Description) -> None:
    """Write the tokeniser, set to cut and pad texts as the run did."""
    assert description.tokens
    reader = reader_of(description.tokens)
    assert isinstance(reader, Tokeniser)
    tokeniser = reader.library
    if is_transformers(model) and not description.tokens.has_targets:
        tokeniser.model_max_length = description.tokens.longest
        tokeniser.padding_side = "left" if origin_of(model).pads_left else "right"
        if (pad := model.config.get_text_config().pad_token_id) in range(len(tokeniser)):
            tokeniser.pad_token = tokeniser.convert_ids_to_tokens(pad)
    if description.tokens.prompt_format == "plain":
        # Chat tools then write a prompt as the run did, and not by a template that it never used.
        opening = "".join(tokeniser.convert_ids_to_tokens(list(reader.opening)))
        tokeniser.chat_template = f"{{{{ {json.dumps(opening, ensure_ascii=False)} }}}}{_PLAIN_TEMPLATE}"
    tokeniser.save_pretrained(folder)


def _complete_config(model: Any, description: Description) -> None:
    """Give a transformers config the run's labels, and undo what was set in it for training alone."""
    config, text = model.config, model.config.get_text_config()
    config.dtype = torch.float32
    if hasattr(text, "use_cache"):
        text.use_cache = True
    if getattr(text, "pad_token_id", None) == -1:
        text.pad_token_id = None
    # One logit stands for two classes.
    if description.classes and len(description.classes) == config.num_labels:
        config.id2label = dict(enumerate(description.classes))
        config.label2id = {name: label for label, name in enumerate(description.classes)}
    if description.task in _PROBLEM_TYPES and not (description.tokens and description.tokens.has_targets):
        # One logit's loss is the binary cross-entropy, which transformers keeps for several labels.
        task = "multi-label" if isinstance(objective_of(model), OneLogit) else description.task
        config.problem_type = _PROBLEM_TYPES[task if description.classes else "regression"]
    if description.tokens and description.tokens.prompt_format:
        model.generation_config.eos_token_id = end_tokens(model, prompt_reader(description.tokens).end)
        model.generation_config.use_cache = True


class _Adapter:
    """A copy of what trained in `model` under LoRA, taken before `model` is stripped of its adapters."""

    def __init__(self, model: Any, description: Description) -> None:
        layers = [name for name in adapted_layers(model) if ".base_layer" not in name]
        fused = tuple(f"{name}." for name, one in model.named_modules() if isinstance(one, nn.TransformerEncoderLayer))
        if skipped := origin_of(model).never_called or [name for name in layers if name.startswith(fused)]:
            raise InputError(f"under plain peft, this model would pass over its adapter on {skipped[0]}; {_USE_MERGE}")
        trained = [name for name, one in model.named_parameters() if one.requires_grad and ".lora_" not in name]
        owners = {name.rpartition(".")[0] for name in trained} | set(origin_of(model).head if trained else ())
        self._whole = sorted(name for name in owners if not name.startswith(tuple(f"{one}." for one in owners)))
        self._factors = {name: one for name, one in model.state_dict().items() if ".lora_" in name}
        self._config, self._description = copy.deepcopy(model.peft_config[ADAPTER]), description
        names = [f".{name}" for name, _ in model.named_modules()]
        # Other readers of adapters expect a list, but peft takes its entries as the ends of names.
        is_clear = sum(name.endswith(tuple(f".{one}" for one in layers)) for name in names) == len(layers)
        self._config.target_modules = set(layers) if is_clear else "|".join(map(re.escape, layers))
        self._config.modules_to_save = list(self._whole) or None
        if is_transformers(model) and description.tokens:
            self._config.task_type = "SEQ_CLS"
            if description.tokens.has_targets:
                self._config.task_type = "SEQ_2_SEQ_LM" if description.tokens.is_encoder_decoder else "CAUSAL_LM"

    def pretrained_base(self, plain: Any, settings: ModelSettings, folder: Path) -> tuple[Any, str, str | None] | None:
        """The library's own copy of the pretrained model, with its name and revision, if `plain` still equals it.

        Only its config is then written to `folder`.
        """
        source, name = source_args(settings), str(settings.pretrained)
        subfolder = source.pop("subfolder", "")
        # An adapter's config has no place for a subfolder on the Hub.
        if settings.name != "huggingface" or (subfolder and not Path(name).is_dir()):
            return None
        name = str(Path(name, subfolder).resolve()) if Path(name).is_dir() else name
        _complete_config(plain, self._description)
        options = {"config": copy.deepcopy(plain.config), "ignore_mismatched_sizes": True, "dtype": torch.float32}
        options |= {key: value for key, value in settings.args.items() if key == "variant"}
        with quiet_transformers(), torch.random.fork_rng([]):
            base = type(plain).from_pretrained(name, **options | source)
        theirs, saved = base.state_dict(), tuple(f"{one}." for one in self._whole)
        if not all(key.startswith(saved) or one.equal(theirs[key]) for key, one in plain.state_dict().items()):
            return None
        plain.config.save_pretrained(folder)
        return base, name, source.get("revision")

    def saved_and_reloaded(
        self, plain: nn.Module, folder: Path, base: nn.Module, name: str, revision: str | None
    ) -> nn.Module:
        """Write the adapter for the model `name`, and have peft load it on to `base`. Both models are used up."""
        import peft

        try:
            with torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
                adapted = peft.get_peft_model(plain, self._config, revision=revision)
                adapted.base_model.model.load_state_dict(self._factors, strict=False)
                adapted.peft_config[ADAPTER].base_model_name_or_path = name
                adapted.save_pretrained(folder, save_embedding_layers=False)
                reloaded = peft.PeftModel.from_pretrained(base, folder, torch_device="cpu")
        except _LOADING_ERRORS as error:
            raise InputError(f"peft cannot hold this model's adapter ({error}); {_USE_MERGE}") from error
        # peft's model card is a form with nothing filled in.
        (folder / "README.md").unlink(missing_ok=True)
        return reloaded
