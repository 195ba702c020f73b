"""Write a run's model as a folder that the model's own library loads."""

import copy
import os
import shutil
import warnings
from pathlib import Path

from fedalign.data.description import DESCRIPTION_FILE
from fedalign.errors import InputError
from fedalign.models.checkpoints.loading import BASE_FOLDER
from fedalign.models.lora.folding import unloaded
from fedalign.models.saving import Adapter, save_preprocessing, save_whole
from fedalign.runs.trained import Trained


def check_free(out: Path) -> None:
    """Refuse a place that holds anything."""
    if os.path.lexists(out) and not (out.is_dir() and not any(out.iterdir())):
        raise InputError(f"{out} already exists, and is never overwritten; choose another --out")


def export(trained: Trained, out: Path, *, merge: bool) -> str:
    """Write the model of `trained`, which is used up, and say what it is. `out` appears only once it is whole."""
    if trained.config.stream.name == "permuted":
        warnings.warn("the model expects its inputs permuted, as they were in the run's last task", stacklevel=1)
    out = out.resolve()
    scratch = out.with_name(f".{out.name}.{os.getpid()}.partial")
    scratch.mkdir(parents=True)
    try:
        written = _write(trained, scratch, out, merge=merge)
        check_free(out)
        scratch.replace(out)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return written


def _write(trained: Trained, folder: Path, final: Path, *, merge: bool) -> str:
    model, settings, kept = trained.model, trained.config.model, trained.description
    (folder / DESCRIPTION_FILE).write_text(kept.to_json(), encoding="utf-8")
    save_preprocessing(model, folder, settings, kept)
    adapter = Adapter(model, kept) if settings.lora_rank and not merge else None
    if settings.lora_rank:
        del unloaded(model, merge=merge).peft_config
    if adapter is None:
        save_whole(model, folder, settings, kept)
        return "the model, with its adapters merged in" if settings.lora_rank else "the model"
    if (base := adapter.pretrained_base(model, settings, folder / BASE_FOLDER)) is None:
        save_whole(model, folder / BASE_FOLDER, settings, kept)
        base, name = copy.deepcopy(model), str(final / BASE_FOLDER)
    else:
        name = str(settings.pretrained)
        name = str(Path(name).resolve()) if Path(name).is_dir() else name
    adapter.save(model, folder, base, name)
    return f"a peft adapter for {name}"
