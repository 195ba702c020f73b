"""The exact Hessian of the mean loss over a model's last layers."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedalign.diagnostics.gradients import differentiating, gradient
from fedalign.neurons import Layer, Site, Watch
from fedalign.seeding import torch_rng
from fedalign.training import objective_of

_BATCH = 1_024


def hessian(model: nn.Module, layers: Sequence[Layer], inputs: Tensor, labels: Tensor) -> Tensor:
    """Over the parameters of one or two layers, in their order."""
    parameters = parameters_of(model, layers)
    size = sum(parameter.numel() for parameter in parameters)
    total = parameters[0].new_zeros(size, size)
    probe = torch.randn(size, generator=torch_rng(0, "curvature")).to(total)
    for batch, answers in zip(inputs.split(_BATCH), labels.split(_BATCH), strict=True):
        matrix = _by_units(model, layers, batch, answers)
        # The other layers stay out of the graph, so a backward pass costs only the layers in question.
        with differentiating(model, parameters):
            loss = objective_of(model)(model, batch, answers, "sum")
            gradients = gradient(loss, parameters, create_graph=True)
            # One product shows whether the short way holds; shared weights or coupled examples would break it.
            product = gradient(gradients @ probe, parameters, retain_graph=True)
            if matrix is None or len(matrix) != size or (matrix @ probe - product).norm() > 1e-4 * product.norm():
                matrix = torch.stack([gradient(entry, parameters, retain_graph=True) for entry in gradients])
        total += matrix / len(inputs)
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
