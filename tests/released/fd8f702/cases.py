"""The configs that release fd8f702 ran. Paths start at this folder."""

OWN = "tests.released.fd8f702.own_code"
BASE = {"data.name": f"{OWN}:patterns", "model.width": 4}
PFN, PNU = {"strategy.name": "fedpfn"}, {"strategy.name": "fedpnu"}
SOME = {"strategy.fraction": 0.75}
ADAM = {"client.optimizer": "adam", "client.lr": 0.01, "client.weight_decay": 0.0}
LORA = {"model.lora_rank": 2}
ON_DISK = {"engine.state_mb": 0}
TEXT = ADAM | {"data.name": "text", "data.root": "inputs/texts", "data.context": 8, "partition.name": "iid"}
GPT = TEXT | {"model.name": "gpt", "model.heads": 2, "model.depth": 1, "model.mlp_ratio": 1}
PHOTOS = ADAM | {"data.name": "folder", "data.root": "inputs/photos", "partition.name": "iid", "partition.clients": 2}
PAIRS = ADAM | {"data.name": f"{OWN}:pairs", "data.tokens": True, "data.pad_token": 1, "partition.name": "iid"}
HOOKS = {"local.name": [f"{OWN}:EveryHook"], "local.args.pull": 0.2}


def pretrained(folder, library="huggingface"):
    return {"model.name": library, "model.pretrained": folder, "model.width": None}


CASES = {
    "skewed": {"local.name": ["logit-adjust", "centre"], "strategy.aggregator": "fedavgm", "barrier.every": 3},
    "ntd-sam-pnu": PNU | {"local.name": ["ntd", "sam"], "client.clip": 0.5},
    "fedacg": SOME | {"strategy.name": "fedacg", "strategy.aggregator": "trimmed-mean", "strategy.trim": 0.34},
    # One of each, whose order decides the rounding and what SAM's second pass sees.
    "three-slots": PFN
    | SOME
    | {"local.name": ["sam"], "strategy.correction": "feddyn", "client.regularizer": "l2-init"},
    "prox-wasserstein": {"strategy.name": "fedprox", "client.regularizer": "wasserstein", "local.name": ["centre"]},
    "scaffold-on-disk": PNU | SOME | ON_DISK | {"strategy.correction": "scaffold", "client.regularizer": "l2"},
    "matched": {"strategy.aggregator": "matched", "client.independent_init": True},
    "adamw-cosine": ADAM
    | {"client.optimizer": "adamw", "client.weight_decay": 0.1, "client.schedule": "cosine", "client.warmup_rounds": 1},
    "rmsprop-ema": {
        "client.optimizer": "torch.optim:RMSprop",
        "client.lr": 0.003,
        "eval.ema": 0.5,
        "data.validation": 12,
    },
    "fedbn": SOME | {"strategy.name": "fedbn", "model.norm": "batch", "strategy.aggregator": "fedadam"},
    "fedper-reset": {"strategy.name": "fedper", "reset.name": "shrink-perturb", "reset.every": 2},
    "local": SOME | {"strategy.name": "local"},
    "centralised": {"strategy.name": "centralised", "eval.clients": True},
    "frozen-body": PFN | {"model.name": f"{OWN}:frozen_body", "model.width": None},
    "vit": ADAM | {"model.name": "vit", "model.heads": 2, "model.depth": 1, "model.mlp_ratio": 1, "model.patch": 2},
    "gpt": GPT | PFN | {"barrier.every": 3, "barrier.align": "rotation", "barrier.pairs": 1, "barrier.to_global": 1},
    "lstm": TEXT | {"model.name": "lstm", "model.depth": 1, "local.name": ["logit-adjust"]},
    "lora-mlp": LORA | PNU | {"strategy.correction": "scaffold"},
    "lora-gpt": GPT | LORA | {"model.lora_alpha": 4},
    "own-method": PNU | SOME | HOOKS | {"strategy.correction": "prox"},
    "own-aggregator": PFN | SOME | {"strategy.aggregator": f"{OWN}:Unweighted"},
    "own-mask": {"strategy.name": f"{OWN}:ByNeuron", "reset.name": f"{OWN}:clip", "reset.args.limit": 0.3},
    "own-strategy": {"strategy.name": f"{OWN}:Thawing", "strategy.args.decay": 0.8},
    "own-messages": {"strategy.name": f"{OWN}:Editing", "strategy.args.fraction_evaluate": 1.0},
    "own-objective": {"model.name": f"{OWN}:smoothed", "model.width": None},
}
CASES = {name: BASE | settings for name, settings in CASES.items()}

# Kept as whole folders, two rounds in. Those from "short-texts" on began with a partition, a preprocessing or
# trainable weights that a new run may not get.
FOLDERS = {
    "state-on-disk": SOME
    | ON_DISK
    | {"strategy.name": "fedper", "strategy.correction": "scaffold", "local.name": ["fedacg"], "eval.ema": 0.5},
    "own-code": PNU
    | SOME
    | HOOKS
    | {"strategy.aggregator": f"{OWN}:Unweighted", "strategy.correction": "feddyn", "client.regularizer": "l2-init"},
    "short-texts": GPT | {"partition.name": "natural", "data.test_share": 0.5},
    "flower-partitioner": {"seed": 1, "partition.name": "flwr_datasets.partitioner:IidPartitioner"},
    "lora-centre": LORA | {"local.name": ["centre"]},
    "lora-llama": TEXT | LORA | PFN | pretrained("inputs/llama"),
    "lora-roberta": PAIRS | LORA | pretrained("inputs/roberta"),
    "bgr-vit": PHOTOS | pretrained("inputs/vit"),
    "lora-swin": PHOTOS | LORA | pretrained("local-dir:inputs/swin", "timm"),
}
FOLDERS = {name: BASE | settings for name, settings in FOLDERS.items()}
NEEDS = {
    "flower-partitioner": ["flwr_datasets"],
    "bgr-vit": ["transformers"],
    "lora-swin": ["peft", "timm"],
} | {name: ["peft"] for name in ("lora-mlp", "lora-gpt", "lora-centre", "lora-llama", "lora-roberta")}

COMPARED = BASE | {"rounds": 2, "engine.workers": 1, "barrier.every": 2, "barrier.pairs": 1, "barrier.to_global": 1}
COMPARED |= {"eval.ema": 0.5, "eval.clients": True, "model.depth": 1}
COMPARISON = {"vary": {"local.name": ["none", "logit-adjust"]}, "seeds": 2, "holm": True}
