"""The runner and its results, with scripted figures in place of training."""

import csv
import os
import re
import warnings

import pytest

from fedalign.comparison import compare, load_comparison
from fedalign.comparison.export import print_comparison, write_results
from fedalign.comparison.folder import claim
from fedalign.comparison.page import build_page
from fedalign.comparison.paper import paper_tables
from fedalign.comparison.tables import make_tables
from fedalign.errors import InputError, RunError
from fedalign.report.findings import closing_lines
from fedalign.runs.summary import Totals
from tests.comparison.conftest import TINY, flat
from tests.report.folders import HOSTILE, Parsed, barrier, tasks

STRATEGIES = {"strategy": ["fedavg", "fedpfn", "fedpnu"]}


def tables(comparison):
    return {t.title: [dict(zip(t.header, row, strict=True)) for row in t.rows] for t in make_tables(comparison)}


def by_strategy(config):
    """Seeds differ far more than arms do, so only a paired test finds FedPFN's gain."""
    gains = {"fedavg": (0, 0, 0), "fedpfn": (0.019, 0.02, 0.021), "fedpnu": (-0.02, 0.05, 0)}
    return flat(0.3 + 0.2 * config.seed + gains[config.strategy.name][config.seed])


def test_differences_are_paired_and_more_seeds_reuse_finished_cells(scripted):
    first = scripted(by_strategy, vary=STRATEGIES, seeds=1)
    assert [arm.verdict() for arm in first.arms] == ["baseline", "no claim: one seed", "no claim: one seed"]
    rows = tables(scripted(by_strategy, vary=STRATEGIES, seeds=3))["Accuracy"]
    assert [row["Verdict"] for row in rows] == ["baseline", "higher", "no clear difference"]
    assert (rows[1]["Accuracy, last round (%)"], rows[1]["Difference"]) == ("52.0 ± 20.1", "+2.0 [+1.6, +2.4]")
    assert len(scripted.trained()) == len({name for name, _ in scripted.trained()}) == 9


def test_arms_that_are_the_same_train_once_and_stay_readable_under_other_values(scripted):
    for ratios in ([0.2, 0.8], [0.3, 0.4]):
        vary = {"strategy.mask_ratio": ratios, "strategy.name": ["fedavg", "fedpfn"]}
        comparison = scripted(by_strategy, vary=vary, seeds=1, baseline=str(ratios[0]))
        assert [arm.verdict() for arm in comparison.groups()["fedavg"]] == ["baseline", "same runs as baseline"]
    assert len(scripted.trained()) == 1 + 4


def test_a_diverged_seed_is_shown_and_blocks_any_claim(scripted):
    def script(config):
        return None if (config.strategy.name, config.seed) == ("fedpfn", 0) else by_strategy(config)

    scripted(script, vary=STRATEGIES)
    comparison = scripted(script, vary=STRATEGIES)
    row = tables(comparison)["Accuracy"][1]
    assert (row["Verdict"], row["Difference"]) == ("1 of 3 diverged", "–")
    assert row["Accuracy, last round (%)"].endswith("†")
    assert comparison.warnings() == ["fedpfn, seed 0, diverged: round 2 is not finite"]
    assert len(scripted.trained()) == 9


def test_tuning_goes_by_validation_and_warns_at_the_edge(scripted):
    def script(config):
        rate, name = config.client.lr, config.strategy.name
        best = {"fedavg": 0.2, "fedpfn": 0.1}.get(name)
        # The test set always prefers the highest rate.
        return best and flat(rate, validation_accuracy=1 - abs(rate - best))

    comparison = scripted(script, vary=STRATEGIES, tune={"client.lr": [0.1, 0.2, 0.3]}, seeds=1)
    assert [[run.config.client.lr for run in arm.runs] for arm in comparison.arms] == [[0.2], [0.1], []]
    assert comparison.arms[2].verdict() == "every candidate diverged"
    at_edge, diverged = comparison.warnings()
    assert at_edge.startswith("fedpfn: the best") and "0.1, is the lowest tried" in at_edge
    assert diverged == "fedpnu: every candidate diverged, so it has no result."


def test_a_shorter_tuning_chooses_for_full_length_runs_and_the_tables_say_so(scripted):
    def script(config):
        # Only the short runs prefer 0.3.
        best = 0.3 if config.rounds == 2 else 0.2
        return flat(0.5, validation_accuracy=1 - abs(config.client.lr - best))[: config.rounds]

    options = {"tune": {"client.lr": [0.1, 0.2, 0.3, 0.4]}, "seeds": 1}
    short = scripted(script, tune_rounds=2, **options)
    assert [(run.config.client.lr, run.config.rounds) for run in short.arms[0].runs] == [(0.3, 5)]
    write_results(short)
    assert "Each tuning run had 2 rounds" in (scripted.out / "table.md").read_text("utf-8")
    assert "in runs of 2 rounds" in (scripted.out / "paper.tex").read_text("utf-8")

    # The short runs do not stand in for a later tuning at full length.
    full = scripted(script, **options)
    assert [run.config.client.lr for run in full.arms[0].runs] == [0.2]


def test_every_table_file_carries_the_grids_edge_and_rejected_replies(scripted):
    def script(config):
        masked = config.strategy.name == "fedpfn"
        faults = {"rejected": [{"client": 0, "reason": "not finite"}]} if masked else {}
        return flat(0.5, validation_accuracy=1 - abs(config.client.lr - (0.3 if masked else 0.2)), **faults)

    options = {"tune": {"client.lr": [0.1, 0.2, 0.3]}, "seeds": 1}
    comparison = scripted(script, vary={"strategy": ["fedavg", "fedpfn"]}, **options)
    marked = [(row["Tuned learning rate"], row["Verdict"]) for row in tables(comparison)["Accuracy"]]
    assert marked == [("0.2", "baseline"), ("0.3‡", "no claim: one seed§")]
    write_results(comparison)
    for name in ("table.md", "table.tex"):
        text = (scripted.out / name).read_text("utf-8")
        assert "0.3, is the highest tried" in text
        assert "fedpfn: the averages leave out replies that were rejected, 5 in all" in text
        assert "fedpfn, tuning: the runs leave out replies that were rejected, 15 in all" in text
    with (scripted.out / "table.csv").open(encoding="utf-8") as file:
        records = [(row["at_grid_edge"], row["rejected_replies"]) for row in csv.DictReader(file)]
    assert records == [("", "0"), ("client.lr", "5")]


def test_a_bound_that_rounds_to_zero_keeps_its_sign(scripted):
    # The interval is 0.96 ± 4.303 × 0.4 / √3 points, or −0.03 to 1.95.
    def script(config):
        return flat(0.5 + (config.strategy.name == "fedpfn") * (0.0056, 0.0096, 0.0136)[config.seed])

    row = tables(scripted(script, vary={"strategy": ["fedavg", "fedpfn"]}))["Accuracy"][1]
    assert (row["Difference"], row["Verdict"]) == ("+1.0 [-0.0, +2.0]", "no clear difference")


@pytest.mark.parametrize(("stream", "split"), [("permuted", "test"), ("random-label", "training set")])
def test_random_label_accuracy_is_not_called_test_accuracy(scripted, stream, split):
    options = {"seeds": 1, "tune": {"client.lr": [0.01, 0.1]}}
    comparison = scripted(lambda config: tasks([0.5] * 4, validation_accuracy=0.5), TINY, {"stream": stream}, **options)
    [paper] = paper_tables(comparison)
    assert paper.title == f"{split.split()[0].capitalize()} accuracy"
    assert ("Tuned on a validation split" in paper.caption) == (split == "test")
    assert build_page(comparison)[1]["accuracy"].title == f"Accuracy: {split}"
    assert ("training set" in make_tables(comparison)[0].caption) == (stream == "random-label")


def test_a_stream_is_judged_at_the_ends_of_its_first_and_last_ten_tasks(scripted):
    def script(config):
        accuracies = [0.9] * 10 + [0.1] * 40 + [0.7] * 5 + [0.8] * 5
        return tasks(accuracies, earlier_accuracy=0.4, diagnostics={"dead": 0.3})

    row = tables(scripted(script, overrides=["stream=permuted"], seeds=1))["Tasks"][0]
    columns = ("First 10 tasks (%)", "Last 10 tasks (%)", "Earlier tasks (%)", "Dead units (%)")
    assert [row[column] for column in columns] == ["90.0", "75.0", "40.0", "30.0"]


@pytest.mark.parametrize(
    ("rounds", "every", "length"), [(5, 1, 1), (9, 1, 1), (10, 1, 2), (24, 1, 4), (40, 1, 5), (40, 2, 1)]
)
def test_the_closing_mean_covers_at_most_a_fifth_of_a_run_everywhere(
    tmp_path, scripted, undrawn, rounds, every, length
):
    lines = [{"round": at} | ({} if at % every else {"accuracy": at / 100}) for at in range(1, rounds + 1)]
    expected, totals = (rounds - (length - 1) / 2) / 100, Totals()
    for line in lines:
        totals.add(line)
    assert (totals.figures()["closing_rounds"], totals.figures()["accuracy_closing"]) == (
        length,
        pytest.approx(expected),
    )
    [arm] = scripted(lambda config: lines, seeds=1).arms
    assert arm.estimate().mean == pytest.approx(expected)
    assert closing_lines(arm.runs[0])[0].endswith(f"last {length} rounds: {expected:.2%})" if length > 1 else "0%")


def test_a_short_stream_is_judged_on_a_fifth_of_its_tasks(scripted):
    comparison = scripted(lambda config: tasks([0.1] * 8 + [0.5, 0.7]), overrides=["stream=permuted"], seeds=1)
    assert (comparison.window.name(), comparison.arms[0].values["accuracy"]) == ("last 2 tasks", [pytest.approx(0.6)])


def test_a_candidate_with_results_is_shown_until_a_better_one_is_trained(scripted):
    def script(config):
        return flat(config.client.lr, validation_accuracy=1 - abs(config.client.lr - 0.2))

    options = {"tune": {"client.lr": [0.1, 0.2, 0.3]}, "seeds": 1}
    trials = scripted(script, **options).arms[0].tuning.outcomes
    (trials[0].path / "metrics.jsonl").write_text('{"round": 1, "accuracy": 0.1, "validation_accuracy": 2}\n')
    opened = load_comparison(scripted.out)
    assert opened.arms[0].values["accuracy"] == [0.2] and "client.lr=0.1, is not trained yet" in opened.warnings()[0]
    assert scripted(script, **options).arms[0].values["accuracy"] == [0.1]


def test_best_round_target_and_bytes(scripted):
    def script(config):
        accuracies = [0.1, 0.2, 0.6 if config.seed == 0 else 0.3, 0.4, 0.4]
        return [{"accuracy": accuracy, "bytes_up": 100, "bytes_down": 300} for accuracy in accuracies]

    comparison = scripted(script, seeds=2, target=0.5)
    assert comparison.arms[0].estimate("rounds_to_target") is None
    row = tables(comparison)["Speed and cost"][0]
    assert row["Accuracy, best round (%)"] == "50.0 ± 14.1"
    assert (row["Rounds to target"], row["Sent"]) == ("1 of 2 missed", "2 kB")


@pytest.mark.parametrize(("cap", "seeds", "workers"), [(4, 2, "22"), (2, 3, "000"), (1, 1, "0")])
def test_spare_cores_go_to_the_cells(scripted, cap, seeds, workers):
    scripted(by_strategy, overrides={"engine.workers": cap}, seeds=seeds)
    given = "".join(count for _, count in scripted.trained())
    # A last cell gets both cores if the two before it end together.
    assert given == workers or (cap, given) == (2, "002")


def test_one_core_means_one_long_lived_process(scripted):
    comparison = scripted(lambda config: flat(0.5, process=os.getpid()), overrides={"engine.workers": 1})
    assert len({run.metrics[0]["process"] for run in comparison.arms[0].runs}) == 1


def test_failed_and_crashed_cells_are_passed_and_tried_again_next_time(scripted):
    def script(config):
        if config.strategy.name == "fedpfn":
            raise RunError("too few replies")
        return os._exit(7) if config.strategy.name == "fedpnu" else flat(0.5)

    comparison = scripted(script, vary=STRATEGIES, seeds=1)
    assert [arm.verdict() for arm in comparison.arms] == ["baseline", "failed", "failed"]
    assert "too few replies" in comparison.warnings()[0]
    assert "died with status 7" in comparison.warnings()[1]
    assert len(scripted.trained()) == 4
    assert not scripted(by_strategy, vary=STRATEGIES, seeds=1).warnings()


@pytest.mark.filterwarnings("always")
def test_a_warning_is_shown_once_and_not_for_every_cell(scripted, monkeypatch, tmp_path):
    def show(message, *_):
        with (tmp_path / "shown").open("a") as file:
            print(message, file=file)

    def script(config):
        for text in ("about the data", "about training"):
            warnings.warn(text, stacklevel=1)
        return flat(0.5)

    monkeypatch.setattr(warnings, "showwarning", show)
    monkeypatch.setattr("fedalign.simulation.launch.check", lambda _: warnings.warn("about the data", stacklevel=1))
    scripted(script, overrides={"engine.workers": 1})
    assert re.findall("about .*", (tmp_path / "shown").read_text()) == ["about the data", "about training"]


def test_a_cell_that_cannot_run_stops_everything_before_training(scripted):
    with pytest.raises(InputError, match=r"partition\.clients=500"):
        scripted(by_strategy, vary={"partition.clients": [2, 500]})
    assert not scripted.out.exists()


@pytest.mark.parametrize("script", [by_strategy, lambda config: None], ids=["completed", "diverged"])
def test_cells_trained_on_other_data_are_not_reused(scripted, script):
    summary = scripted(script, seeds=1).arms[0].outcomes[0].path / "summary.json"
    summary.write_text(summary.read_text().replace('"data_fingerprint": "', '"data_fingerprint": "0'))
    with pytest.raises(InputError, match="other data"):
        scripted(by_strategy, seeds=1)


def test_cells_trained_on_another_split_are_not_reused(tmp_path):
    split, out = tmp_path / "split.json", tmp_path / "out"
    settings = {"rounds": 1, "data.train_size": 6000, "partition.name": "file", "partition.file": str(split)}
    split.write_text("[[0, 1], [2, 3]]")
    first, again = (compare(TINY, settings, seeds=1, out=out).arms[0].values for _ in range(2))
    assert first == again
    split.write_text("[[0, 1], [2, 4]]")
    with pytest.raises(InputError, match="another split"):
        compare(TINY, settings, seeds=1, out=out)


@pytest.mark.parametrize("name", ["table.md", "comparison.json"])
def test_another_folder_is_never_adopted(scripted, name):
    scripted.out.mkdir()
    (scripted.out / name).write_text("{}")
    with pytest.raises(InputError, match=r"not a comparison's|not written by"):
        scripted(by_strategy)
    assert [(file.name, file.read_text()) for file in scripted.out.iterdir()] == [(name, "{}")]


def test_a_folder_has_one_writer(scripted, monkeypatch):
    monkeypatch.setattr("fedalign.comparison.folder._LOCK_SECONDS", 0)
    with claim(scripted.out), pytest.raises(InputError, match="in use"):
        scripted(by_strategy)


def test_every_output_keeps_labels_as_text(scripted, capsys):
    labels = ["=1+1", f"[bold]{HOSTILE}"]
    arms = [
        {"label": label, "set": {"strategy": name}} for label, name in zip(labels, ("fedavg", "fedpfn"), strict=True)
    ]
    measured = barrier(aligned={"loss": 0.0625, "sweeps": 4})
    scripted(lambda config: [line | {"barrier": measured} for line in by_strategy(config)], TINY | {"arm": arms})
    plots = scripted.out / "plots"
    plots.mkdir()
    for name in ("accuracy-2.pdf", "mine.pdf"):
        (plots / name).touch()
    comparison = load_comparison(scripted.out)
    write_results(comparison)
    page = Parsed((scripted.out / "report.html").read_text("utf-8"))
    assert labels[1] in page.texts
    assert "script" not in page.tags
    with (scripted.out / "table.csv").open(encoding="utf-8") as file:
        first, second = csv.DictReader(file)
    assert (first["arm"], second["aligned_sweeps"], second["pair_loss_barrier"]) == ("'=1+1", "4.0", "0.125")
    assert float(second["accuracy_difference"]) == pytest.approx(0.02)
    names = {plot.stem for plot in plots.iterdir()}
    assert {"accuracy", "differences", "mine"} <= names
    assert "accuracy-2" not in names
    print_comparison(comparison)
    lines = capsys.readouterr().out.splitlines()
    assert max(len(line) for line in lines if "─" in line) <= 100
    assert any("[bold]" in line and "+2.0 [+1.8, +2.2]" in line for line in lines)
