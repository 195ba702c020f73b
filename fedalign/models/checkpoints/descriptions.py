"""Find what a checkpoint's inputs and logits stand for."""

import json
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from fedalign.data.description import METADATA_KEY, Description, parse_description, read_description
from fedalign.runs.migrations.descriptions import known_of_old_run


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
            return parse_description(text, path)
    if run := run_folder_of(path):
        return read_description(run) or known_of_old_run(run)
    if not path.is_dir() and not path.name.startswith(("model.", "pytorch_model.", "adapter_")):
        return None
    folder = path if path.is_dir() else path.parent
    return read_description(folder) or _of_library_folder(folder)


def _of_library_folder(folder: Path) -> Description | None:
    with suppress(OSError, ValueError, AttributeError):
        config = json.loads((folder / "config.json").read_bytes())
        names = config.get("id2label") or config.get("label_names")
        if names:
            return Description(
                classes=[names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else names
            )
    return None
