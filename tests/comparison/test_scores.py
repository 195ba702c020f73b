"""Comparisons that go by a metric of the user's, stop early, or have unseen clients. The runs are scripted."""

import csv
import json

import pytest

from fedalign.comparison import load_comparison
from fedalign.comparison.answer import answer
from fedalign.comparison.export import print_comparison, write_results
from fedalign.comparison.page import build_page
from fedalign.comparison.paper import paper_tables
from fedalign.errors import InputError
from tests.comparison.conftest import NOISE, TINY, flat, table
from tests.report.folders import HOSTILE, Parsed, barrier, drawn

TWO = {"strategy.name": ["fedavg", "fedpfn"]}


def with_summaries(comparison, entries):
    """The comparison, read again after `entries(run)` was added to each run's summary."""
    for run in comparison.runs:
        (run.path / "summary.json").write_text(json.dumps(run.summary | entries(run)))
    return load_comparison(comparison.path)


def gain(config):
    return (0.1 + NOISE[config.seed]) * (config.strategy.name == "fedpfn")


@pytest.mark.parametrize(
    ("by", "label", "sign", "verdict"), [("auroc", "AUROC", 1, "higher"), ("loss", "Loss", -1, "lower loss")]
)
def test_the_chosen_metric_decides_and_the_others_are_reported(scripted, undrawn, by, label, sign, verdict):
    def script(config):
        by_client = {"mean": 0.25, "worst": 0.125, "p10": 0.2, "std": 0.1}
        return flat(0.8 - gain(config), f1=0.25, client_f1=by_client, **{by: 0.7 + sign * gain(config)})

    comparison = scripted(script, TINY, {"eval.by": by, "eval.metrics": ["f1"]}, vary=TWO)
    masked = comparison.arms[1]
    assert (masked.verdict(), masked.verdict("accuracy")) == (verdict, "lower")
    assert answer(comparison)[0].startswith("FedPFN has the") and "Clearly better than FedAvg" in answer(comparison)[0]
    [paper] = paper_tables(comparison)
    assert paper.header[1] == label and paper.bold == {(1, 1)} and "label's units" not in paper.caption
    assert list(build_page(comparison)[1])[:2] == ["differences", by]
    write_results(comparison)
    [_, row] = csv.DictReader((scripted.out / "table.csv").read_text("utf-8").splitlines())
    assert (row["f1"], row["by_client_f1_worst"]) == ("0.25", "0.125")
    assert table(comparison, "F1 by client")["FedPFN"]["Worst (%)"] == "12.5 ± 0.0"
    assert masked.estimate("units_moved") is None
    for ask in (masked.estimate, masked.difference, masked.verdict):
        for name in ("acuracy", "dice", "rmse"):
            with pytest.raises(InputError, match=f"no metric '{name}'"):
                ask(name)


def test_runs_that_stop_early_count_at_their_best_validation_round(scripted):
    def script(config):
        # The test set prefers round 1, and the last round is the worst.
        scores = [0.9, 0.5 + gain(config), 0.3, 0.2, 0.1][: 3 + config.seed]
        return [{"accuracy": score} for score in scores]

    comparison = scripted(script, TINY, {"eval.patience": 1, "data.validation": 0.2}, vary=TWO)
    comparison = with_summaries(comparison, lambda run: {"best_round": 2, "stopped_by": "patience"})
    plain, masked = comparison.arms
    assert plain.values["accuracy"] == [0.5] * 3 and masked.verdict() == "higher"
    assert "best_accuracy" not in plain.values and not comparison.warnings()
    assert drawn(build_page(comparison)[1]["accuracy"])[0][1][3:] == pytest.approx([0.7 / 3, 0.2])
    assert "best validation round; 6 of 6 stopped early" in answer(comparison)[-1]


def test_the_answer_names_unseen_clients_and_arms_that_a_guess_would_match(scripted, undrawn):
    def script(config):
        named = {"clients": [HOSTILE], "examples": [9], "accuracy": [0.5]}
        return flat(0.855 + gain(config), seen_accuracy=0.9, unseen_accuracy=0.5, by_unseen_client=named)

    guess = {"baseline": {"class": "no", "accuracy": 0.85}}
    comparison = with_summaries(scripted(script, vary=TWO), lambda run: guess)
    _, unseen, guessed, _ = answer(comparison)
    assert unseen == f"Accuracy on the unseen client {HOSTILE} alone: FedAvg, 50.0%; FedPFN, 50.0%."
    assert "(“no”) would score 85.0% in accuracy, about as well as FedAvg or better" in guessed
    assert table(comparison, "Unseen clients")["FedAvg"][f"{HOSTILE} (%)"] == "50.0 ± 0.0"
    assert "script" not in Parsed(build_page(comparison)[0].html()).tags


def test_beside_a_personalised_arm_every_arm_keeps_its_score_on_unseen_clients(scripted):
    def script(config):
        return flat(0.7, client_accuracy={"mean": 0.8}, unseen_accuracy=0.4 if config.is_personalised else 0.5)

    plain, personalised = scripted(script, vary={"strategy.name": ["fedavg", "fedper"]}, seeds=1).arms
    assert plain.values["accuracy"] == [0.8]
    assert personalised.difference("unseen_accuracy").mean == pytest.approx(-0.1)


def test_three_arms_print_the_answer_and_one_table_and_the_page_shows_how_to_carry_on(scripted, capsys, undrawn):
    def script(config):
        return flat(0.5 + gain(config), barrier=barrier(units_moved={"share": 0.1}), bytes_up=10 + 100 * gain(config))

    comparison = scripted(script, vary={"strategy.name": ["fedavg", "fedpfn", "fedpnu"]})
    print_comparison(comparison)
    lines = capsys.readouterr().out.strip().splitlines()
    assert lines[0] == answer(comparison)[0] and sum("─" in line for line in lines) == 1
    assert sum(1 + len(line) // 80 for line in lines) <= 30
    assert f"fedalign compare {scripted.out} --seeds 5" in Parsed(build_page(comparison)[0].html()).texts
