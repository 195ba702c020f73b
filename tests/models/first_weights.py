"""LoRA is refused on random weights, so tests hand a small model its own seeded weights as `model.init`."""

import os
import warnings
from pathlib import Path

from safetensors.torch import save_file

import fedalign
from fedalign.data.description import METADATA_KEY, Description
from fedalign.models.backbone import weights_fingerprint
from fedalign.models.origin import origin_of
from fedalign.runs.experiment import Experiment


def with_first_weights(config):
    """`config`, in which LoRA on a random model starts from a file of the weights that its seed draws."""
    if not config.model.lora_rank or config.model.init or config.model.name == "huggingface":
        return config
    with warnings.catch_warnings(action="ignore"):
        experiment = Experiment(config)
        model = experiment.seeded_model()
    if not origin_of(model).is_random:
        return config
    state = {name.replace("base_layer.", ""): one for name, one in model.state_dict().items() if ".lora_" not in name}
    file = Path(
        os.environ["FEDALIGN_CACHE"], f"first-{weights_fingerprint(state)}-{experiment.fingerprint}.safetensors"
    )
    if not file.exists():
        metadata = {METADATA_KEY: Description(tokens=experiment.data.tokens).to_json()}
        save_file({name: tensor.clone() for name, tensor in state.items()}, file, metadata)
    return fedalign.load_config(config, {"model.init": str(file)})
