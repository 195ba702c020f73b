import torch
from torch import nn
from torch.nn.functional import cross_entropy

from fedalign import fusion
from fedalign.training import Objective
from tests import toys
from tests.strategies.plain_loop import plain_federation


class Smoothed(Objective):
    def logits(self, output):
        return output["logits"]

    def loss(self, logits, labels, reduction="mean"):
        return cross_entropy(logits, labels, reduction=reduction, label_smoothing=0.3)


class ReturnsADict(nn.Sequential):
    objective = Smoothed()

    def __init__(self, num_classes):
        super().__init__(nn.Flatten(), nn.Linear(36, 5), nn.ReLU(), nn.Linear(5, num_classes))

    def forward(self, images):
        return {"logits": super().forward(images)}


def test_a_models_own_objective_trains_scores_matches_and_diagnoses(tmp_path):
    def backward(model, server, inputs, labels, counts, free):
        cross_entropy(model(inputs)["logits"], labels, label_smoothing=0.3).backward()

    measured = {"barrier.every": 3, "barrier.align": "ste", "barrier.pairs": 1, "diagnostics.every": 3}
    result = toys.run(tmp_path, {"model.name": f"{__name__}:ReturnsADict"}, measured)
    torch.testing.assert_close(toys.weights(result), dict(plain_federation(result.config, backward)))
    # With 30% smoothing over 3 classes, no model's loss is under the entropy of (0.8, 0.1, 0.1).
    line = result.metrics[-1]
    assert min(line["loss"], line["train_loss"], *line["barrier"]["curves"][0]["loss"]) > 0.639
    assert line["diagnostics"]["curvature_rank"] > 0


def test_scoring_switches_tf32_off_and_back_on():
    def switches():
        cudnn = torch.backends.cudnn
        return {cudnn.allow_tf32, cudnn.conv.fp32_precision == "tf32" if hasattr(cudnn, "conv") else cudnn.allow_tf32}

    class Noting(nn.Linear):
        def forward(self, inputs):
            seen.append(switches())
            return super().forward(inputs)

    seen = []
    score = fusion.score(Noting(2, 2), [(torch.zeros(1, 2), torch.tensor([0]))])
    assert score.examples == 1
    assert seen == [{False}]
    assert switches() == {True}
