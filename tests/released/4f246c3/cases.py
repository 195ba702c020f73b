"""The configs that release 4f246c3 ran. Paths start at this folder."""

from tests.released.fd8f702.cases import ADAM, BASE, GPT, LORA, PFN, PHOTOS, PNU, SOME, TEXT, pretrained

PRIVATE = {"privacy.noise_multiplier": 0.5, "privacy.clip": 0.05, "strategy.fraction": 0.6, "data.normalize": False}
TABLE = {"data.name": "table", "data.root": "inputs/patients.csv", "partition.name": "natural", "partition.clients": 20}
NOTES = ADAM | {"data.name": "table", "data.root": "inputs/notes.csv", "data.text_column": "text"}

CASES = {
    "private-adaptive": PFN | PRIVATE | {"privacy.clip": "adaptive", "privacy.count_noise": 1.0},
    "private-adam": PNU | PRIVATE | {"strategy.aggregator": "fedadam", "strategy.dropout": 0.2},
    "quantised": PFN | {"upload.name": "quantise", "stragglers.share": 0.5},
    "sign-flip": SOME | {"attack.name": "sign-flip", "attack.share": 0.25, "strategy.aggregator": "median"},
    "alie": PNU | {"attack.name": "alie", "attack.share": 0.25},
    "label-flip": {"attack.name": "label-flip", "attack.share": 0.5},
    "fednova-moon": SOME | {"local.name": ["fednova", "moon"], "stragglers.share": 0.5},
    "regmean": {"strategy.aggregator": "regmean", "rounds": 1},
    "rolora": LORA | {"local.name": ["rolora"]},
    "flexlora": LORA | {"local.name": ["flexlora"]},
}
CASES = {name: BASE | settings for name, settings in CASES.items()}

# Kept as whole folders, two rounds in.
FOLDERS = {
    "private": PFN | PRIVATE | {"privacy.clip": "adaptive", "privacy.count_noise": 1.0},
    "top-k": PFN | SOME | {"upload.name": "top-k", "upload.share": 0.2},
    "alias-keys": PFN
    | SOME
    | {"local.name": ["fedacg"], "strategy.correction": "scaffold", "client.regularizer": "l2-init"},
    "tied": PFN | {"model.name": "tests.toys:Awkward", "data.name": "tests.toys:blobs", "model.width": None},
    "stream": {"stream.name": "class-pairs", "stream.rounds_per_task": 1, "reset.name": "snr", "barrier.every": 2},
    "table": TABLE | {"data.ignore_columns": "cost", "strategy.name": "fedper"},
    "regression": TABLE | {"data.task": "regression", "data.label_column": "cost", "data.ignore_columns": "label"},
    "rows": {"data.name": "npz", "data.root": "inputs/rows.npz", "partition.name": "iid"},
    "gpt": GPT,
    "lora-llama": TEXT | LORA | PFN | pretrained("inputs/llama"),
    "lora-notes": NOTES | {"partition.name": "iid"} | LORA | pretrained("inputs/llama"),
    "lora-swin": PHOTOS | LORA | pretrained("local-dir:inputs/swin", "timm"),
    "bgr-vit": PHOTOS | pretrained("inputs/vit"),
}
FOLDERS = {name: BASE | settings for name, settings in FOLDERS.items()}
# Folders of release fd8f702 that this release trained for a third round, which put `data.legacy` in their configs.
CARRIED_ON = {
    "carried-llama": "fd8f702/lora-llama",
    "carried-vit": "fd8f702/bgr-vit",
    "carried-own-code": "fd8f702/own-code",
}
NEEDS = {
    **{name: ["dp_accounting"] for name in ("private", "private-adaptive", "private-adam")},
    **{name: ["peft"] for name in ("rolora", "flexlora", "lora-llama", "lora-notes", "carried-llama")},
    **{name: ["transformers"] for name in ("bgr-vit", "carried-vit")},
    "lora-swin": ["peft", "timm"],
}

COMPARED = BASE | {"rounds": 2, "engine.workers": 1, "barrier.every": 2, "barrier.pairs": 1, "barrier.to_global": 1}
COMPARED |= {"model.depth": 1, "strategy.prox_mu": 0.1}
COMPARISON = {"vary": {"strategy.correction": ["none", "prox"]}, "tune": {"client.lr": [0.01, 0.1]}, "seeds": 2}
