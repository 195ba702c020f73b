"""Local methods, one file each. The built-in ones use the hooks of `LocalMethod` and nothing else."""

from fedalign.methods.centre import Centre
from fedalign.methods.ditto import Ditto
from fedalign.methods.fedacg import FedACG
from fedalign.methods.fedbabu import FedBABU, FineTune
from fedalign.methods.feddyn import FedDyn
from fedalign.methods.fednova import FedNova
from fedalign.methods.fedprox import FedProx
from fedalign.methods.fedrep import FedRep
from fedalign.methods.l2 import L2
from fedalign.methods.l2_init import L2Init
from fedalign.methods.logit_adjust import LogitAdjust
from fedalign.methods.lora.fedrot import FedRot
from fedalign.methods.lora.ffa_lora import FfaLora
from fedalign.methods.lora.flexlora import FlexLora
from fedalign.methods.lora.rolora import RoLora
from fedalign.methods.moon import Moon
from fedalign.methods.ntd import NotTrueDistillation
from fedalign.methods.sam import SharpnessAware
from fedalign.methods.scaffold import Scaffold
from fedalign.methods.wasserstein import Wasserstein
from fedalign.training.hooks import ClientContext, ClientTask, LocalMethod, Outputs, Reply, ServerContext
from fedalign.training.needs import Needs
from fedalign.training.step import Step

__all__ = [
    "L2",
    "Centre",
    "ClientContext",
    "ClientTask",
    "Ditto",
    "FedACG",
    "FedBABU",
    "FedDyn",
    "FedNova",
    "FedProx",
    "FedRep",
    "FedRot",
    "FfaLora",
    "FineTune",
    "FlexLora",
    "L2Init",
    "LocalMethod",
    "LogitAdjust",
    "Moon",
    "Needs",
    "NotTrueDistillation",
    "Outputs",
    "Reply",
    "RoLora",
    "Scaffold",
    "ServerContext",
    "SharpnessAware",
    "Step",
    "Wasserstein",
]
