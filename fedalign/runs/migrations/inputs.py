"""The first weights of a run whose release kept no digest of `model.init`."""

from contextlib import suppress
from pathlib import Path

from fedalign.config import Config
from fedalign.config.local import CORRECTIONS, REGULARIZERS
from fedalign.config.training import STRATEGIES
from fedalign.errors import InputError
from fedalign.models.backbone import weights_fingerprint
from fedalign.runs.checkpoint import read_checkpoint
from fedalign.runs.record import CHECKPOINT_FILE

_UNTOUCHING = {*CORRECTIONS, *REGULARIZERS}


def init_of_old_run(folder: Path, saved: Config) -> str | None:
    """The digest of the checkpoint's first weights, unless the config `saved` changed them before round 1."""
    if saved.strategy.name in STRATEGIES and not saved.strategy.prune and saved.methods.keys() <= _UNTOUCHING:
        # A finished run needs no checkpoint.
        with suppress(InputError):
            return weights_fingerprint(read_checkpoint(folder / CHECKPOINT_FILE).parts.get("initial", {}))
    return None
