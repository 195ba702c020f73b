"""Have a model's own library write it, with its labels and its tokeniser or image processor."""

import copy
import re
import warnings
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from fedalign.config.model import ModelSettings
from fedalign.data.description import Description
from fedalign.data.text.tokenising import Tokeniser, reader_of
from fedalign.errors import InputError
from fedalign.models.lora.uncalled_layers import ADAPTER, adapted_layers
from fedalign.models.origin import origin_of, probe
from fedalign.models.processors import processor_like
from fedalign.models.transformers_support import is_transformers, quiet_transformers
from fedalign.neurons.permuting import same_outputs
from fedalign.training import objective_of

_USE_MERGE = "export it with --merge"


def save_whole(model: Any, folder: Path, settings: ModelSettings, kept: Description) -> None:
    """Write `model`, which has no adapters, as transformers or timm would, or else as a state dict."""
    folder.mkdir(exist_ok=True)
    if is_transformers(model):
        _complete_config(model, kept)
        with quiet_transformers():
            model.save_pretrained(folder)
    elif settings.name == "timm":
        _save_timm(model, folder, settings, kept)
    else:
        state = {name: one.clone(memory_format=torch.contiguous_format) for name, one in model.state_dict().items()}
        safetensors.torch.save_file(state, folder / "model.safetensors")


def save_preprocessing(model: Any, folder: Path, settings: ModelSettings, kept: Description) -> None:
    """Write the tokeniser or the image processor, set to do what the run did."""
    if kept.tokens and kept.tokens.tokenizer:
        reader = reader_of(kept.tokens)
        assert isinstance(reader, Tokeniser)
        tokeniser = reader.library
        if is_transformers(model) and not kept.tokens.has_targets:
            tokeniser.model_max_length = kept.tokens.longest
            tokeniser.padding_side = "left" if origin_of(model).pads_left else "right"
            if (pad := model.config.get_text_config().pad_token_id) in range(len(tokeniser)):
                tokeniser.pad_token = tokeniser.convert_ids_to_tokens(pad)
        tokeniser.save_pretrained(folder)
    elif kept.images and settings.name == "huggingface":
        processor_like(settings, kept.images, kept.input_shape).save_pretrained(folder)


class Adapter:
    """What trained in `model` under LoRA. `model` may then be stripped of its adapters."""

    def __init__(self, model: Any, kept: Description) -> None:
        layers = [name for name in adapted_layers(model) if ".base_layer." not in name]
        fused = tuple(f"{name}." for name, one in model.named_modules() if isinstance(one, nn.TransformerEncoderLayer))
        if skipped := origin_of(model).never_called or [name for name in layers if name.startswith(fused)]:
            raise InputError(f"under plain peft, this model would pass over its adapter on {skipped[0]}; {_USE_MERGE}")
        trained = [name for name, one in model.named_parameters() if one.requires_grad and ".lora_" not in name]
        owners = {name.rpartition(".")[0] for name in trained} | set(origin_of(model).head if trained else ())
        self._whole = sorted(name for name in owners if not name.startswith(tuple(f"{one}." for one in owners)))
        self._factors = {name: one for name, one in model.state_dict().items() if ".lora_" in name}
        self._config = copy.deepcopy(model.peft_config[ADAPTER])
        names = [f".{name}" for name, _ in model.named_modules()]
        # Other readers of adapters expect a list, but peft takes its entries as the ends of names.
        is_clear = sum(name.endswith(tuple(f".{one}" for one in layers)) for name in names) == len(layers)
        self._config.target_modules = set(layers) if is_clear else "|".join(map(re.escape, layers))
        self._config.modules_to_save = list(self._whole) or None
        if is_transformers(model) and kept.tokens:
            self._config.task_type = "CAUSAL_LM" if kept.tokens.has_targets else "SEQ_CLS"
        self._kept, self._inputs = kept, probe(model)[:1]
        self._logits = self._output(model)

    def pretrained_base(self, plain: Any, settings: ModelSettings, folder: Path) -> Any:
        """The library's own copy of the pretrained model, if that is what lies under the adapter in `plain`.

        Only its config is then written to `folder`.
        """
        if settings.name != "huggingface":
            return None
        _complete_config(plain, self._kept)
        options = {"config": copy.deepcopy(plain.config), "ignore_mismatched_sizes": True, "dtype": torch.float32}
        with quiet_transformers(), torch.random.fork_rng([]):
            base = type(plain).from_pretrained(settings.pretrained, **options)
        theirs, saved = base.state_dict(), tuple(f"{name}." for name in self._whole)
        if all(name.startswith(saved) or one.equal(theirs[name]) for name, one in plain.state_dict().items()):
            plain.config.save_pretrained(folder)
            return base
        return None

    def save(self, plain: nn.Module, folder: Path, base: nn.Module, base_name: str) -> None:
        """Write the adapter, and check that peft reads it back on to `base`. Both models are used up."""
        import peft

        try:
            with torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
                adapted = peft.get_peft_model(plain, self._config)
                adapted.base_model.model.load_state_dict(self._factors, strict=False)
                adapted.peft_config[ADAPTER].base_model_name_or_path = base_name
                adapted.save_pretrained(folder, save_embedding_layers=False)
                logits = self._output(peft.PeftModel.from_pretrained(base, folder, torch_device="cpu"))
        except (ValueError, TypeError, LookupError, RuntimeError) as error:
            raise InputError(f"peft cannot hold this model's adapter ({error}); {_USE_MERGE}") from error
        if not same_outputs(self._logits, logits):
            raise InputError(f"peft does not repeat this model's logits from its adapter; {_USE_MERGE}")
        # peft's model card is a form with nothing filled in.
        (folder / "README.md").unlink(missing_ok=True)

    @torch.no_grad()
    def _output(self, model: Any) -> Tensor:
        tokens, inner = self._kept.tokens, model.get_base_model() if hasattr(model, "get_base_model") else model
        if tokens and is_transformers(inner):
            return model.eval()(input_ids=self._inputs % tokens.vocabulary).logits
        return objective_of(inner).logits(model.eval()(self._inputs))


def _complete_config(model: Any, kept: Description) -> None:
    config, text = model.config, model.config.get_text_config()
    config.dtype = torch.float32
    if hasattr(text, "use_cache"):
        text.use_cache = True
    if getattr(text, "pad_token_id", None) == -1:
        text.pad_token_id = None
    if kept.classes:
        config.id2label, config.label2id = (
            dict(enumerate(kept.classes)),
            {one: at for at, one in enumerate(kept.classes)},
        )
    if not (kept.tokens and kept.tokens.has_targets):
        config.problem_type = "single_label_classification" if kept.classes else "regression"


def _save_timm(model: Any, folder: Path, settings: ModelSettings, kept: Description) -> None:
    from timm.models._hub import save_for_hf

    assert kept.images
    ours = kept.images.settings
    if ours.get("bgr"):
        warnings.warn("timm has no record of data.bgr; reverse each image's channels yourself", stacklevel=1)
    stale = ("test_input_size", "test_crop_pct", "label_names", "label_descriptions")
    model.pretrained_cfg = {key: value for key, value in model.pretrained_cfg.items() if key not in stale}
    model.pretrained_cfg |= {"input_size": kept.input_shape, "mean": ours["mean"], "std": ours["std"]}
    model.pretrained_cfg |= {"interpolation": ours.get("interpolation", "bilinear"), "num_classes": kept.outputs}
    model.pretrained_cfg |= {"crop_pct": 1.0, "crop_mode": "squash"}
    args = {key: value for key, value in settings.args.items() if not key.startswith("pretrained")}
    save_for_hf(model, str(folder), {"label_names": kept.classes or None}, args, safe_serialization=True)
