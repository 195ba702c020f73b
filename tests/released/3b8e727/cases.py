"""The configs that release 3b8e727 ran."""

from tests import toys

CONVNET = {"model.name": "tests.toys:normalised_convnet"}
RESNET = {"model.name": "resnet20", "model.width": 2, "model.depth": 1}
PFN, PNU = {"strategy.name": "fedpfn"}, {"strategy.name": "fedpnu"}
ADAM = {"client.optimizer": "adam", "client.lr": 0.003}
TASKS = {"stream.rounds_per_task": 2, "rounds": 4}
CASES = {
    "fedavg": {"client.lr_decay": 0.9, "client.epochs": 2, "barrier.every": 3},
    "fedpfn-prox": PFN | {"strategy.correction": "prox", "strategy.prox_mu": 0.3},
    "fedpnu-scaffold-layers": PNU | {"strategy.correction": "scaffold", "strategy.mask_layers": ["fc2"]},
    "feddyn-yogi": PFN | {"strategy.correction": "feddyn", "strategy.aggregator": "fedyogi", "strategy.fraction": 0.5},
    "prune-l2-init": PFN | {"strategy.mask_every": 0, "strategy.prune": True, "client.regularizer": "l2-init"},
    "l2-median": {"client.regularizer": "l2", "client.regularizer_layers": "fc*", "strategy.aggregator": "median"},
    "wasserstein": CONVNET | {"client.regularizer": "wasserstein", "strategy.name": "scaffold"},
    "adam-dropout": PNU | ADAM | {"model.dropout": 0.3, "model.norm": "layer"},
    "demanding": toys.DEMANDING | {"data.augment": ["crop", "flip"], "barrier.every": 3, "barrier.align": "weight"},
    "lone-example": CONVNET | {"partition.name": "iid", "client.batch_size": 29, "client.momentum": 0.0},
    "resnet-cbp": RESNET | PFN | {"reset.name": "cbp", "reset.cbp.maturity": 1, "reset.cbp.fraction": 0.3},
    "permuted-snr": TASKS | {"stream.name": "permuted", "reset.name": ["snr", "redo"], "reset.redo.tau": 0.6},
    "noisy-shrink": TASKS | {"stream.name": "noisy", "reset.name": "shrink-perturb", "strategy.name": "feddyn"},
    "pairs-interpolate": TASKS | {"stream.name": "class-pairs", "reset.name": "interpolate", "diagnostics.every": 4},
    "independent": PFN | {"client.independent_init": True, "rounds": 1, "strategy.correction": "prox"},
    "tied-pruned": PFN | {"model.name": "tests.toys:Awkward", "strategy.mask_every": 0, "strategy.prune": True},
    "bfloat16": PFN | {"engine.precision": "bfloat16", "client.steps": 5, "strategy.dropout": 0.3},
    "flower": PFN
    | {"strategy.aggregator": "flwr.serverapp.strategy:FedProx", "strategy.aggregator_args.proximal_mu": 0.2},
}
# Kept as whole folders, two rounds in.
FOLDERS = {
    "scaffold": toys.DEMANDING | {"partition.clients": 3},
    "feddyn": {"strategy.name": "feddyn", "client.regularizer": "l2-init", "model.width": 4, "reset.name": "snr"},
}
COMPARISON = {"vary": {"strategy.name": ["fedavg", "fedpnu"]}, "tune": {"client.lr": [0.01, 0.1]}, "seeds": 1}
COMPARED = {"rounds": 2, "model.width": 4, "engine.workers": 1}
