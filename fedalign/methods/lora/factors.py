"""What the federated LoRA methods share: finding a model's adapters, and algebra on their two factors."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fedalign.errors import InputError
from fedalign.training.hooks import LocalMethod, State
from fedalign.training.needs import Needs

# peft's names for a layer's A, and for an embedding's.
_NAME = re.compile(r"(.*\blora_)(?:A(\.[^.]+\.weight)|embedding_A(\.[^.]+))")

Factors = tuple[Tensor, Tensor]
"""(B, A), of shapes (groups, outputs, rank) and (groups, rank, inputs). Only a grouped convolution has several."""


class Adapter(NamedTuple):
    """The names of an adapter's factors: `a` starts at random, and `b` at zero.

    In an embedding peft has that the other way round, so its product is read transposed.
    """

    b: str
    a: str
    is_transposed: bool = False

    def read(self, weights: Mapping[str, Tensor]) -> Factors:
        """Read the adapter's factors from `weights`, as matrices in double precision."""
        b, a = weights[self.b].detach(), weights[self.a].detach()
        b, a = (b.T, a.T) if self.is_transposed else (b.flatten(1), a.flatten(1))
        groups = len(a) // b.shape[1]
        # Apple's GPUs have no float64.
        b, a = (one.cpu().double() if one.is_mps else one.double() for one in (b, a))
        return b.unflatten(0, (groups, -1)), a.unflatten(0, (groups, -1))

    @torch.no_grad()
    def write(self, weights: State, factors: Factors) -> None:
        """Copy `factors` into the adapter's tensors in `weights`."""
        for name, factor in zip((self.b, self.a), factors, strict=True):
            matrix = factor.flatten(0, 1).to(weights[name].dtype)
            weights[name].copy_(matrix.T if self.is_transposed else matrix.reshape(weights[name].shape))


def find_adapters(parameters: Iterable[str]) -> list[Adapter]:
    """The adapters that have both factors among the names of `parameters`."""
    names = dict.fromkeys(parameters)
    found = [
        Adapter(f"{match[1]}B{match[2]}", match[0])
        if match[2]
        else Adapter(match[0], f"{match[1]}embedding_B{match[3]}", is_transposed=True)
        for match in filter(None, map(_NAME.fullmatch, names))
    ]
    return [adapter for adapter in found if adapter.a in names and adapter.b in names]


class LoraMethod(LocalMethod):
    """A method that acts on the model's LoRA adapters."""

    capturable = True
    needs = Needs()
    adapters: Sequence[Adapter] = ()
    mixes_ranks = False
    """The method changes the basis between the factors, so every entry of both must be free to move."""

    def setup(self, model: nn.Module, inputs: Tensor) -> None:
        self.adapters = find_adapters(name for name, weight in model.named_parameters() if weight.requires_grad)
        who = type(self).__name__
        if not self.adapters:
            raise InputError(f"local.name: {who} acts on LoRA adapters, and the model trains none; set model.lora_rank")
        if self.mixes_ranks and any(hasattr(one, "lora_A") and hasattr(one, "num_experts") for one in model.modules()):
            raise InputError(f"local.name: {who} cannot act on the adapters of peft's target_parameters")


class MeanProduct:
    """The weighted mean of several products B·A. It is kept as stacked factors for as long as those are narrow."""

    def __init__(self) -> None:
        self._terms: list[tuple[Tensor, Tensor, float]] = []
        self._folded: Tensor | None = None
        self._weight = 0.0

    def add(self, factors: Factors, weight: float) -> None:
        b, a = factors
        self._terms.append((b.float(), a.float(), weight))
        self._weight += weight
        # From here on the whole matrix is the smaller, so memory stops growing with the number of clients.
        if len(self._terms) * a.shape[1] > min(b.shape[1], a.shape[2]):
            product = torch.matmul(*stacked(self._weighted()))
            self._terms, self._folded = [], product if self._folded is None else self._folded + product

    def factors(self) -> Factors:
        """Two factors whose product is the mean."""
        terms = self._weighted()
        if (folded := self._folded) is not None:
            groups, outputs, inputs = folded.shape
            identity = identity_like(folded, min(outputs, inputs)).expand(groups, -1, -1)
            terms.append((identity, folded) if outputs < inputs else (folded, identity))
        b, a = stacked(terms)
        return b / self._weight, a

    def _weighted(self) -> list[Factors]:
        return [(weight * b.double(), a.double()) for b, a, weight in self._terms]


def stacked(terms: list[Factors]) -> Factors:
    """Factors of the sum of these products."""
    return torch.cat([b for b, _ in terms], dim=2), torch.cat([a for _, a in terms], dim=1)


def identity_like(tensor: Tensor, size: int) -> Tensor:
    return torch.eye(size, dtype=tensor.dtype, device=tensor.device)


def nearest_orthogonal(matrices: Tensor, *, reflects: bool) -> Tensor:
    """For each square matrix M, the orthogonal R that maximises tr(RᵀM). Unless it `reflects`, det R = 1."""
    # A client that diverged must get as far as the server, which leaves it out.
    matrices = matrices.nan_to_num(0, 0, 0)
    # Directions that M says nothing about stay where they are.
    nudge = 1e-9 * torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-100
    left, _, right = torch.linalg.svd(matrices + nudge * identity_like(matrices, matrices.shape[-1]))
    if not reflects:
        left[..., -1] *= torch.linalg.det(left @ right).sign()[..., None]
    return left @ right
