"""A model's curvature: the exact Hessian over its last layers, and the Gram matrix of per-example gradients."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedalign.neurons import Layer, Site, Watch
from fedalign.seeding import torch_rng
from fedalign.training import objective_of

_BATCH = 1_024
_MOST_LOGITS, _MOST_TARGETS = 2**25, 2**18
FISHER_EXAMPLES = 256
# 256 gradients of this length take 134 MB. Longer ones are sketched down to it.
SKETCH_LENGTH = 1 << 17


def batch_size(model: nn.Module, inputs: Tensor, labels: Tensor, most: int) -> int:
    """`most`, or fewer examples where each has so many tokens or pixels that they would take too much memory."""
    if labels.ndim == 1:
        return most
    with torch.no_grad():
        logits = objective_of(model).logits(model(inputs[:1]))
    return max(1, min(most, _MOST_LOGITS // logits.numel(), _MOST_TARGETS // labels[0].numel()))


# The fused kernels of attention have no second derivative.
@sdpa_kernel(SDPBackend.MATH)
def hessian(model: nn.Module, layers: Sequence[Layer], inputs: Tensor, labels: Tensor) -> Tensor:
    """The Hessian of the mean loss over the parameters of one or two `layers`, in their order."""
    parameters = parameters_of(model, layers)
    size = sum(parameter.numel() for parameter in parameters)
    total = parameters[0].new_zeros(size, size)
    probe = torch.randn(size, generator=torch_rng(0, "curvature")).to(total)
    step = batch_size(model, inputs, labels, _BATCH)
    for batch, answers in zip(inputs.split(step), labels.split(step), strict=True):
        matrix = _by_units(model, layers, batch, answers)
        # The other layers stay out of the graph, so a backward pass costs only the layers in question.
        with differentiating(model, parameters):
            loss = objective_of(model)(model, batch, answers, "sum")
            gradients = gradient(loss, parameters, create_graph=True)
            # One product shows whether the unit-by-unit Hessian is right; shared weights or coupled examples break it.
            product = gradient(gradients @ probe, parameters, retain_graph=True)
            if matrix is None or len(matrix) != size or (matrix @ probe - product).norm() > 1e-4 * product.norm():
                matrix = torch.stack([gradient(entry, parameters, retain_graph=True) for entry in gradients])
        total += matrix / max(1, int(objective_of(model).count(labels)))
    return total


def parameters_of(model: nn.Module, layers: Sequence[Layer]) -> list[Tensor]:
    known = dict(model.named_parameters(remove_duplicate=False))
    return list({name: known[name] for layer in layers for name in layer.parameters if name in known}.values())


def _by_units(model: nn.Module, layers: Sequence[Layer], inputs: Tensor, labels: Tensor) -> Tensor | None:
    """The summed Hessian of dense layers from a backward pass per unit, not per parameter; None for other layers.

    With z = W·x, the block of layers a and b is Σₙ ∂²ℓₙ/∂zₐ∂z_b ⊗ xₐ·x_bᵀ. The second layer's input depends on the
    first, which adds Σₙ ∂ℓₙ/∂z₂ ⊗ ∂x₂/∂z₁ ⊗ x₁ between them.
    """
    if any(layer.inputs.function != "linear" or layer.inputs.dim != 1 for layer in layers):
        return None
    weights = [model.state_dict()[layer.parameters[0]] for layer in layers]
    has_bias = [len(layer.parameters) > 1 for layer in layers]
    sites = [layer.inputs for layer in layers]
    sites += [replace(site, side="output", size=len(weight)) for site, weight in zip(sites, weights, strict=True)]
    reads: list[Tensor] = []
    nudges: list[Tensor] = []

    def see(site: Site, values: Tensor) -> None:
        if site.side == "input":
            reads.append(values.clone())
        else:
            nudges.append(torch.zeros_like(values, requires_grad=True))
            values += nudges[-1]

    def per_example(column: Tensor) -> Tensor:
        """The gradient of each example's value over the parameters, through the layers' outputs: a row each."""
        gradients = torch.autograd.grad(column.sum(), nudges, retain_graph=True, materialize_grads=True)
        parts = []
        for error, read, biased in zip(gradients, reads, has_bias, strict=True):
            parts += [(error[:, :, None] * read.detach()[:, None]).flatten(1), error[:, : None if biased else 0]]
        return torch.cat(parts, dim=1)

    objective = objective_of(model)
    with differentiating(model, []):
        with Watch(sites, see):
            output = model(inputs)
        loss = objective.loss(objective.logits(output), labels, "sum")
        errors = torch.autograd.grad(loss, nudges, create_graph=True, materialize_grads=True)
        if any(len(error) != len(inputs) or not error.requires_grad for error in errors):
            return None
        rows = []
        for error, read, biased in zip(errors, reads, has_bias, strict=True):
            with_one = functional.pad(read.detach(), (0, 1), value=1).T
            blocks = torch.stack([with_one @ per_example(column) for column in error.unbind(1)])
            rows += [blocks[:, :-1].flatten(0, 1), blocks[: None if biased else 0, -1]]
        matrix = torch.cat(rows)
        if reads[-1].requires_grad:
            columns = [errors[-1].detach().T @ per_example(column) for column in reads[-1].unbind(1)]
            cross, start = torch.stack(columns, dim=1).flatten(0, 1), len(rows[0]) + len(rows[1])
            matrix[start : start + len(cross)] += cross
            matrix[:, start : start + len(cross)] += cross.T
    return matrix


def gradient_gram(model: nn.Module, parameters: Sequence[Tensor], inputs: Tensor, labels: Tensor) -> Tensor:
    """G·Gᵀ for the per-example gradients G, which has the empirical Fisher's non-zero spectrum.

    Long gradients go through one fixed count sketch, which keeps inner products in expectation.
    """
    inputs, labels = inputs[:FISHER_EXAMPLES], labels[:FISHER_EXAMPLES]
    size = sum(parameter.numel() for parameter in parameters)
    rows = parameters[0].new_zeros(len(inputs), min(size, SKETCH_LENGTH))
    signs = None
    if size > SKETCH_LENGTH:
        signs = (2 * torch.randint(2, (size,), generator=torch_rng(0, "fisher"), dtype=torch.int8) - 1).to(rows)
    with differentiating(model, parameters):
        for row, example, answer in zip(rows, inputs.split(1), labels.split(1), strict=True):
            flat = gradient(objective_of(model)(model, example, answer), parameters)
            for piece in (flat if signs is None else flat * signs).split(SKETCH_LENGTH):
                row[: len(piece)] += piece
    return rows @ rows.T


def gradient(value: Tensor, parameters: Sequence[Tensor], **options: Any) -> Tensor:
    """The gradient of `value` as one vector. Every `.grad` is left alone."""
    parts = torch.autograd.grad(value, list(parameters), materialize_grads=True, **options)
    return torch.cat([part.reshape(-1) for part in parts])


@contextmanager
def differentiating(model: nn.Module, parameters: Sequence[Tensor]) -> Iterator[None]:
    """Track gradients for these parameters and no others."""
    wanted = set(map(id, parameters))
    before = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        for parameter, _ in before:
            parameter.requires_grad_(id(parameter) in wanted)
        with torch.enable_grad():
            yield
    finally:
        for parameter, required in before:
            parameter.requires_grad_(required)
