import json
from unittest.mock import Mock

import pytest

from fedalign.cli import main
from fedalign.comparison import compare
from fedalign.errors import DivergedError, InputError, RunError
from fedalign.report.runs import build_page
from fedalign.runs.folder import RunFolder
from tests import toys

SETTINGS = {"eval.clients": True, "barrier.every": 2, "client.lr": 0.003}


def test_a_frame_and_figures_of_one_run(tmp_path):
    run = toys.run(tmp_path, SETTINGS)
    frame = run.frame().set_index("round")
    assert frame["client_accuracy.worst"].tolist() == [line["client_accuracy"]["worst"] for line in run.metrics]
    assert frame["barrier.fusion.loss"].isna().tolist() == [True, False, False]
    assert run.frame().attrs["labels"]["barrier.fusion.loss"] == "Fusion loss barrier"
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["report", str(tmp_path), "--pdf"])
    assert (tmp_path / "plots/each-clients-accuracy.pdf").read_bytes().startswith(b"%PDF")
    titles = [chart.title for chart in build_page([run]).charts]
    assert len(list(tmp_path.glob("plots/*.pdf"))) == len(titles)
    assert run.metrics[-1]["barrier"]["units_moved"]["share"] == 0 and "Units moved" not in titles


def wandb_records(folder):
    """For each offline run under `folder`, by age: its id, its history by round and its exit code."""
    from wandb.proto.wandb_internal_pb2 import Record

    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime):
        # A header of 7 bytes, then records that each follow a checksum, a length and a type. All fit one block.
        content, place, logged, code = file.read_bytes(), 7, {}, None
        while place < len(content):
            end = place + 7 + int.from_bytes(content[place + 4 : place + 6], "little")
            record, place = Record.FromString(content[place + 7 : end]), end
            row = {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
            logged |= {row["round"]: row["accuracy"]} if row else {}
            code = record.exit.exit_code if record.HasField("exit") else code
        yield file.stem.removeprefix("run-"), logged, code


def test_weights_and_biases_gets_every_round_of_a_resumed_run_and_how_it_ended(tmp_path, monkeypatch):
    out, settings = tmp_path / "run", {"output.wandb": True, "model.name": "tests.toys:Faulty", "model.width": None}
    monkeypatch.setenv("TOY_FAULT", str(tmp_path / "fault"))
    toys.run(out, settings, {"rounds": 2})
    monkeypatch.setenv("WANDB_DIR", str(tmp_path / "second"))
    (tmp_path / "fault").write_text("raise")
    with pytest.raises(RunError):
        toys.run(out, settings, {"strategy.min_replies": 4}, resume=True)
    monkeypatch.setenv("WANDB_DIR", str(tmp_path / "third"))
    accuracies = [line["accuracy"] for line in toys.run(out, settings, resume=True).metrics]
    name = (out / "wandb/run-id").read_text()
    assert [list(wandb_records(tmp_path / folder)) for folder in ("run", "second", "third")] == [
        [(name, {1: accuracies[0], 2: accuracies[1]}, 0)],
        [(name, {}, 1)],
        [(name, {3: accuracies[2]}, 0)],
    ]


@pytest.mark.parametrize(
    ("where", "error", "code"),
    [("save", DivergedError, 1), ("save", KeyboardInterrupt, 255), ("_close", OSError, 1)],
)
def test_weights_and_biases_hears_of_every_bad_end_and_gets_its_own_variables(
    tmp_path, monkeypatch, where, error, code
):
    init, variables = Mock(), {"RUN_ID": "mine", "RESUME": "never", "PROJECT": "study", "NAME": "first"}
    for name, value in (variables | {"CONSOLE": "wrap", "SILENT": "false"}).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.setattr("wandb.init", init)
    monkeypatch.setattr(RunFolder, where, Mock(side_effect=error))
    with pytest.raises((RunError, KeyboardInterrupt)):
        toys.run(tmp_path / "run", {"output.wandb": True, "rounds": 1})
    init.return_value.finish.assert_called_once_with(code)
    given = init.call_args.kwargs
    assert [given[name] for name in ("id", "resume", "project", "name")] == list(variables.values())
    assert (given["settings"].console, given["settings"].silent) == ("wrap", False)
    with pytest.raises(InputError, match="WANDB_RUN_ID"):
        compare(toys.config({"output.wandb": True}), out=tmp_path / "comparison")


def test_tensorboard_is_not_told_how_long_a_private_runs_rounds_took(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    toys.run(tmp_path, {"privacy.noise_multiplier": 1.0, "data.normalize": False, "output.tensorboard": True})
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("epsilon")
    assert [(event.step, event.wall_time) for event in events] == [(1, 0), (2, 0), (3, 0)]
