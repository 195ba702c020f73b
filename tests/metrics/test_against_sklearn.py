"""Each named metric equals scikit-learn's, however the examples are cut into batches."""

import math
from types import SimpleNamespace

import pytest
import torch
from sklearn import metrics as sklearn
from torch import nn

from fedalign import InputError, load_config
from fedalign.fusion import score
from fedalign.training import metric_choices
from fedalign.training.metric_choices import check_metrics, configured_metrics
from fedalign.training.metrics import Meter, Metrics
from fedalign.training.objectives import MultiLabel, Objective, Segmentation

NAMES = ["auroc", "average-precision", "f1", "precision", "recall", "dice", "iou"]
DATA = SimpleNamespace(tokens=None, predicts_tokens=False, is_regression=False, schema=None)


def prepared(names, classes, objective=None, **settings):
    model = nn.Identity()
    model.objective = objective or Objective()
    task = {MultiLabel: "multi-label", Segmentation: "segmentation"}.get(type(objective), "classification")
    config = load_config({"data": {"name": "npz", "task": task}, "eval": {"metrics": names, **settings}})
    return model, configured_metrics(config, DATA, model, list(map(str, range(classes))))


def scored(names, logits, labels, objective=None, size=7, **settings):
    model, metrics = prepared(names, logits.shape[1], objective, **settings)
    return score(model, zip(logits.split(size), labels.split(size), strict=True), metrics).metrics


def by_sklearn(probabilities, truth, chosen):
    """The means over the columns of these tables of examples × classes."""
    counted = {"f1": sklearn.f1_score, "precision": sklearn.precision_score, "recall": sklearn.recall_score}
    counted |= {"dice": sklearn.f1_score, "iou": sklearn.jaccard_score}
    ranked = {"auroc": sklearn.roc_auc_score, "average-precision": sklearn.average_precision_score}
    columns = range(truth.shape[1])
    found = {
        name: [one(truth[:, at], chosen[:, at], zero_division=0) for at in columns] for name, one in counted.items()
    }
    found |= {name: [one(truth[:, at], probabilities[:, at]) for at in columns] for name, one in ranked.items()}
    return pytest.approx({name: sum(values) / len(values) for name, values in found.items()}, abs=1e-6)


@pytest.mark.parametrize(("classes", "present", "positive"), [(2, [1], None), (2, [0], 0), (7, [0, 2, 3, 6], None)])
def test_classes(classes, present, positive):
    torch.manual_seed(classes)
    labels = torch.tensor(present if classes > 2 else [0, 0, 0, 1]).repeat(15)
    truth = nn.functional.one_hot(labels, classes)
    # So confident that float32 probabilities would tie.
    logits = 12 * (torch.randn(60, classes) + truth)
    chosen = nn.functional.one_hot(logits.argmax(1), classes)
    expected = by_sklearn(logits.double().softmax(1)[:, present], truth[:, present], chosen[:, present])
    assert scored(NAMES, logits, labels, positive=positive) == expected
    with pytest.warns() if classes > 2 else torch.no_grad():
        balanced = sklearn.balanced_accuracy_score(labels, logits.argmax(1))
    assert scored(["balanced-accuracy"], logits, labels, size=60) == pytest.approx({"balanced-accuracy": balanced})


def test_top_5_and_specificity():
    torch.manual_seed(0)
    logits, labels = torch.randn(40, 8), torch.arange(40) % 8
    assert scored(["top-5"], logits, labels)["top-5"] == pytest.approx(
        sklearn.top_k_accuracy_score(labels, logits, k=5)
    )
    negatives_found = sklearn.recall_score(labels % 2, logits[:, :2].argmax(1), pos_label=0)
    assert scored(["specificity"], logits[:, :2], labels % 2)["specificity"] == pytest.approx(negatives_found)
    mostly_no = torch.eye(2)[[0, 0, 0, 1]]
    healthy, sick = (scored(["specificity"], mostly_no, torch.full([4], label))["specificity"] for label in (0, 1))
    assert healthy == 0.75 and sick == pytest.approx(float("nan"), nan_ok=True)


def test_several_labels_of_which_one_never_occurs():
    torch.manual_seed(1)
    labels = (torch.rand(50, 4) < torch.tensor([0.5, 0.2, 0.3, 0])).float()
    logits = torch.randn(50, 4) + labels
    assert scored(NAMES, logits, labels, MultiLabel()) == by_sklearn(logits[:, :3], labels[:, :3], logits[:, :3] > 0)


def test_pixels_are_pooled_without_the_ignored():
    torch.manual_seed(2)
    logits, masks = torch.randn(9, 3, 4, 5), torch.randint(3, (9, 4, 5))
    masks[:, 0], masks[7:] = -100, -100
    rows, truth = logits.movedim(1, -1)[masks >= 0], nn.functional.one_hot(masks[masks >= 0])
    expected = by_sklearn(rows.softmax(1), truth, nn.functional.one_hot(rows.argmax(1)))
    assert scored(NAMES, logits, masks, Segmentation()) == expected


@pytest.mark.parametrize("label", [0, 1])
def test_one_class_has_no_auroc(label):
    logits, labels = torch.tensor([[0.0, 1.0], [1.0, 0.0]]), torch.tensor([label, label])
    found = scored(["auroc", "torchmetrics:AUROC", "recall"], logits, labels)
    assert math.isnan(found["auroc"]) and math.isnan(found["AUROC"])
    assert found["recall"] == 0.5 if label else math.isnan(found["recall"])


def test_an_output_that_is_not_a_number_gives_no_score():
    assert math.isnan(scored(["f1"], torch.tensor([[0.0, 1.0], [math.nan, 0.0]]), torch.tensor([1, 0]))["f1"])


def test_counting_metrics_keep_no_pixels_and_ranking_ones_have_a_limit():
    outputs = torch.randn(2, 3, 8, 8), torch.randint(3, (2, 8, 8)), None
    too_many = metric_choices.MOST_KEPT_BYTES // (64 * 3 * 4)
    check_metrics(prepared(["dice", "iou"], 3, Segmentation())[1], Segmentation(), outputs, too_many)
    with pytest.raises(InputError, match="auroc keeps every prediction"):
        check_metrics(prepared(["auroc"], 3, Segmentation())[1], Segmentation(), outputs, too_many)


def test_texts_on_paper():
    from torchmetrics.text import WordErrorRate

    from fedalign.training.metrics_of_text import TEXT_METRIC_CLASSES

    chosen = {name: make() for name, make in TEXT_METRIC_CLASSES.items()} | {"errors": WordErrorRate()}
    meter = Meter(Objective(), Metrics(chosen))
    meter.add(torch.empty(0), torch.empty(0), (["да b c d"], ["да b c d e"]))
    # Every n-gram is right, and the answer is a fifth too short.
    expected = {"rouge-l": 8 / 9, "bleu": math.exp(1 - 5 / 4), "errors": 1 / 5}
    values = meter.values()
    assert 0.5 < values.pop("chrf") < 1 and values == pytest.approx(expected)
