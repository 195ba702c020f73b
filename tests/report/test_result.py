"""What a run's page and its closing lines call the result."""

import pytest

from fedalign.report.findings import closing_lines
from fedalign.report.result import result_paragraphs
from fedalign.report.runs import build_page
from tests.report.folders import HOSTILE, Parsed, barrier, write_run


def words(run):
    return Parsed(build_page([run]).html()).text


def test_under_patience_the_result_is_the_best_validation_round_and_never_the_best_test_round(tmp_path, undrawn):
    settings = {"eval.by": "auroc", "eval.patience": 1, "data.validation": 0.2}
    lines = [{"auroc": score, "accuracy": score / 2} for score in (0.99, 0.75, 0.6)]
    run = write_run(tmp_path, settings, lines, best_round=2, stopped_by="patience")
    text = words(run)
    assert "Result: the test AUROC is 0.750 in round 2, the best on validation data." in text
    assert "stopped after 3 of 50 rounds" in text and "Accuracy\n37.5%" in text and "0.990" not in text
    assert closing_lines(run)[:2] == [
        "AUROC in round 2 of fedavg, the best on validation data: 0.750",
        "Accuracy 37.5%",
    ]


def test_the_best_moving_average_is_given_with_its_own_score(tmp_path):
    lines = [{"accuracy": 0.5, "ema_accuracy": 0.6}, {"accuracy": 0.7, "ema_accuracy": 0.55}]
    run = write_run(tmp_path, {"eval.ema": 0.5, "data.validation": 0.2}, lines, best_round=1)
    assert result_paragraphs(run)[1].endswith("round 1, with a test accuracy of 60.0%; it is in best.safetensors.")


@pytest.mark.parametrize(
    ("guess", "score", "is_told"),
    [(0.85, 0.86, True), (0.85, 0.6, True), (0.85, 0.88, False), (0.98, 0.995, False), (0.01, 0.08, False)],
)
def test_a_model_that_is_no_better_than_a_guess_is_told(tmp_path, guess, score, is_told):
    run = write_run(tmp_path, metrics=[{"accuracy": score}], baseline={"class": "no", "accuracy": guess})
    for lines in (result_paragraphs(run), closing_lines(run)):
        assert any("Always guessing the commonest class" in line for line in lines) == is_told


def test_unseen_clients_are_shown_apart_by_name(tmp_path, undrawn):
    named = {"clients": [HOSTILE, "Oslo"], "examples": [9, 11], "accuracy": [0.5, 0.625]}
    line = {"accuracy": 0.704, "seen_accuracy": 0.842, "unseen_accuracy": 0.588, "by_unseen_client": named}
    text = words(write_run(tmp_path, metrics=[line]))
    assert f"84.2% on the clients that trained, and 58.8% on the unseen clients {HOSTILE} and Oslo." in text
    assert "Oslo\n11\n62.5%" in text


def test_gossip_speaks_of_nodes_and_counts_each_byte_once(tmp_path, undrawn):
    line = {"accuracy": 0.5, "average_accuracy": 0.75, "node_distance": 1.0, "bytes_up": 1000, "bytes_down": 1000}
    line["barrier"] = barrier(units_moved={"share": 0.0})
    text = words(write_run(tmp_path, {"protocol.name": "gossip"}, [line] * 2))
    assert "accuracy of the nodes' own models is 50.0%" in text and "no node holds, has 75.0%" in text
    assert "sampled pair of neighbours" in text and "Sent\n2 kB" in text
    patient = {"protocol.name": "gossip", "eval.patience": 1, "data.validation": 0.2}
    text = " ".join(result_paragraphs(write_run(tmp_path / "patient", patient, [line] * 2, best_round=1)))
    assert "best round's averaged model is best.safetensors" in text and "no node holds, has 75.0%." in text


def test_a_generation_runs_page_goes_by_loss_and_speaks_of_no_classes(tmp_path, undrawn):
    settings = {
        "data": {"name": "table", "task": "generation", "text_column": "q", "label_column": "a"},
        "model.name": "gpt",
    }
    lines = [{"loss": 1.5, "accuracy": 0.5, "perplexity": 4.5, "barrier": barrier()}] * 2
    text = words(write_run(tmp_path, settings | {"partition.name": "iid"}, lines, counts=[[4], [4]], classes=["all"]))
    assert "Result: the test loss is 1.500" in text and "Scored on 100 test tokens" in text
    assert "Label skew" not in text and "chance" not in text


def test_a_page_claims_no_config_for_a_users_own_app(tmp_path, undrawn):
    app = {"strategy": "FedPFN", "mask_ratio": 0.4, "model": "Net"}
    text = words(write_run(tmp_path, metrics=[{"accuracy": 0.5}], own_app=app, settings={"rounds": 1}))
    assert "FedPFN · mask ratio = 0.4 · Net" in text
    assert not [word for word in ("cifar", "cnn", "fedavg", "dirichlet") if word in text.lower()]
