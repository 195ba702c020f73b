"""Run folders with chosen figures, and a reader for the pages made from them."""

import json
from html.parser import HTMLParser

from fedalign.config import dump_config, load_config
from fedalign.simulation.result import load_run

HOSTILE = '<script>alert("x")</script> & $\\frac{$ _a'


def write_run(path, config=(), metrics=(), counts=((3, 1), (0, 4)), classes=("cat", "dog"), **summary):
    config = load_config(dict(config)) if isinstance(config, dict | tuple) else config
    path.mkdir(parents=True, exist_ok=True)
    lines = [{"round": number} | line for number, line in enumerate(metrics, start=1)]
    summary = {"format": 1, "status": "completed", "error": None, "seconds": 2.0} | summary
    (path / "config.toml").write_text(dump_config(config), encoding="utf-8")
    (path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (path / "partition.json").write_text(json.dumps({"classes": classes, "counts": counts}))
    (path / "summary.json").write_text(json.dumps(summary))
    return load_run(path)


def barrier(fusion=-0.25, **changes):
    path = {"loss": 0.125, "accuracy": 0.1, "midpoint_loss_gap": 0.1, "midpoint_accuracy": 0.4, "end_accuracy": 0.5}
    curve = {
        "kind": "pair",
        "clients": [0, 1],
        "alphas": [0, 0.5, 1],
        "loss": [1, None, 1],
        "accuracy": [0.5, 0.4, 0.5],
    }
    return {
        "fusion": {"loss": fusion, "accuracy": -0.5},
        "pairs": path,
        "to_global": None,
        "mean_model": {"loss": 1.0, "accuracy": 0.6},
        "global_model": {"loss": 1.0, "accuracy": 0.6},
        "clients": {"loss": 1.25, "accuracy": 0.4, "distance": 1.5},
        "split": "test",
        "examples": 100,
        "batchnorm": "none",
        "curves": [curve],
    } | changes


def tasks(accuracies, **each_end):
    """Two rounds a task. The first round's accuracy is a decoy."""
    lines = []
    for task, accuracy in enumerate(accuracies):
        lines.append({"task": task, "task_end": False, "accuracy": 0.01, "online_accuracy": 0.2, "units_reset": 1})
        end = {"task": task, "task_end": True, "accuracy": accuracy, "online_accuracy": 0.4, "units_reset": 2}
        lines.append(end | each_end)
    return lines


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(html)
        self.text = "\n".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        if data.strip():
            self.texts.append(data)


def drawn(chart):
    """The x and y values of each line but the one at zero."""
    return [(list(line.get_xdata()), list(line.get_ydata())) for line in chart.axes.lines if line.get_zorder() > 1]


def regression_line(rmse, **more):
    """A line of a regression run, whose worst client has twice the error."""
    no_accuracy = {"accuracy": None}
    measured = barrier(
        pairs={"loss": 0.125, "midpoint_loss_gap": 0.1} | no_accuracy,
        clients={"loss": 0.75, "distance": 1.5} | no_accuracy,
        mean_model={"loss": 0.5} | no_accuracy,
        global_model={"loss": 0.5} | no_accuracy,
        units_moved={"share": 0.0},
    )
    measured["fusion"] |= no_accuracy
    measured["curves"][0]["accuracy"] = [None] * 3
    return {
        "rmse": rmse,
        "mae": rmse / 2,
        "r2": 1 - (rmse / 500) ** 2,
        "loss": (rmse / 500) ** 2,
        "client_rmse": {"mean": 1.5 * rmse, "worst": 2 * rmse, "p90": 1.9 * rmse, "std": rmse / 2},
        "by_client": {"clients": [0, 1], "examples": [9, 9], "rmse": [rmse, 2 * rmse]},
        "barrier": measured,
    } | more
