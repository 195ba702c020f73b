"""A model that hangs while it is scored."""

import os
import time
from pathlib import Path

from tests import toys


def convnet(num_classes):
    """Hangs on the test set if the file `$TOY_STALL` does not exist yet, and makes that file."""
    model = toys.normalised_convnet(num_classes)
    model.register_forward_pre_hook(_stall)
    return model


def _stall(model, inputs):
    if "TOY_STALL" in os.environ and len(inputs[0]) == 60 and not Path(os.environ["TOY_STALL"]).exists():
        Path(os.environ["TOY_STALL"]).touch()
        time.sleep(600)
