"""Config keys and values as a paper would print them: words for keys, and the proper names of methods."""

from fedalign.config import Config
from fedalign.config.base import squash

_PROPER_NAMES = (
    "FedAvg FedPFN FedPNU FedProx SCAFFOLD FedDyn FedACG FedBN FedPer FedNova MOON FedNTD FedSAM FedRot FedAvgM "
    "FedAdam FedYogi FedBuff FedAsync FedRep FedBABU Ditto Nesterov RegMean FFA-LoRA RoLoRA FlexLoRA NTD SAM SNR ReDo "
    "CBP ALIE L2 L2-Init Wasserstein SGD Adam AdamW CNN MLP LeNet ResNet-20 ResNet-18 VGG-11 ViT GPT LSTM ReLU CReLU "
    "Anchored Gossip Power-of-choice CIFAR-10 CIFAR-100 MNIST Fashion-MNIST Shakespeare LEAF Dirichlet IID"
)
_NAMES = {squash(name): name for name in (*_PROPER_NAMES.split(), "Tiny ImageNet", "Fashion-MNIST sample")}
_KEYS = {
    "attack.share": "share of attackers",
    "attack.strength": "attack strength",
    "client.clip": "gradient clip",
    "client.epochs": "local epochs",
    "client.independent_init": "independent starts",
    "client.keep_optimizer": "kept optimiser",
    "client.lr": "learning rate",
    "client.lr_decay": "learning rate decay",
    "client.steps": "local steps",
    "clock.megabits_down": "downlink in Mbit/s",
    "clock.megabits_up": "uplink in Mbit/s",
    "clock.spread": "spread of speeds",
    "data.train_size": "training examples",
    "eval.ema": "moving average",
    "local": "local method",
    "model.lora_alpha": "LoRA α",
    "model.lora_rank": "LoRA rank",
    "partition.alpha": "Dirichlet α",
    "privacy.clip": "update clip",
    "privacy.delta": "δ",
    "privacy.epsilon": "ε",
    "protocol.rescale": "rescaling",
    "stragglers.share": "share of stragglers",
    "strategy.dropout": "client dropout",
    "strategy.fraction": "participation",
    "strategy.mask_every": "rounds per mask",
    "strategy.server_lr": "server learning rate",
    "upload": "compression",
    "upload.share": "share uploaded",
}
_SYMBOLS = {"alpha": "α", "beta": "β", "eta": "η", "mu": "μ", "rho": "ρ", "tau": "τ"}


def proper(value: str) -> str:
    """The proper name of the method, model or data set that a config calls `value`. Other values stay as they are."""
    names = [_NAMES.get(squash(name), name) if name.islower() else name for name in value.split("+")]
    return value if names == value.split("+") else " + ".join(names)


def key_words(key: str) -> str:
    """What the setting `key` is called within a sentence.

    Examples:
        >>> key_words("client.lr"), key_words("strategy.mask_ratio"), key_words("local.fedprox.mu")
        ('learning rate', 'mask ratio', 'FedProx μ')
    """
    section, *names = key.split(".")
    # "every" or "share" alone would not say of what.
    names = [section, *names] if names in ([], ["every"], ["share"]) else names
    return _KEYS.get(key) or " ".join(_SYMBOLS.get(name) or proper(name).replace("_", " ") for name in names)


def settings_in(label: str) -> list[tuple[str, str]]:
    """The keys and values in a label that `describe` made. A method's name, or any other text, has the key ""."""
    parts = [(part, *part.partition("=")) for part in label.split(", ")]
    return [
        (key, value) if equals and key.partition(".")[0] in Config.model_fields else ("", part)
        for part, key, equals, value in parts
    ]


def setting_words(key: str, value: str) -> str:
    if not key:
        return proper(value)
    if value in ("none", "unset", "false"):
        return f"no {key_words(key)}"
    return key_words(key) if value == "true" else f"{key_words(key)} = {proper(value)}"


def in_words(label: str) -> str:
    """A label that `describe` made, in words. A label that a user wrote stays as it is.

    Examples:
        >>> in_words("fedpfn, strategy.mask_ratio=0.2, reset=none"), in_words("Mine, k=3")
        ('FedPFN, mask ratio = 0.2, no reset', 'Mine, k=3')
    """
    return ", ".join(setting_words(key, value) for key, value in settings_in(label))


def capitalised(words: str) -> str:
    """`words` as they begin a sentence or a heading. A symbol such as ε keeps its case."""
    return words[0].upper() + words[1:] if words[:1].isascii() and words else words
