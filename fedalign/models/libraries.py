"""Calls into timm and transformers, with errors that name the setting and without repeated warnings."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedalign.errors import InputError
from fedalign.models.transformers_support import quiet_transformers
from fedalign.util.extras import require

_LOADED: set[tuple[str, str]] = set()


@contextmanager
def loading(hub: str, pretrained: str | None, purpose: str) -> Iterator[str]:
    """Yields the name that the library knows the model by, and blames the key for whatever goes wrong."""
    if not pretrained:
        raise InputError(f'model.name = "{hub}" needs model.pretrained, to say which model')
    require("timm" if hub == "timm" else "transformers", f'model.name = "{hub}"')
    try:
        if hub == "timm":
            is_folder = Path(pretrained, "config.json").is_file()
            yield f"local-dir:{pretrained}" if is_folder else pretrained.removeprefix("timm/")
        else:
            # Every worker and lane loads the model, and each would repeat the warnings.
            with quiet_transformers(warnings=(pretrained, purpose) not in _LOADED):
                yield pretrained
            _LOADED.add((pretrained, purpose))
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"model.pretrained: cannot load {pretrained}: {type(error).__name__}: {error}") from error
