import json

import pytest

from fedalign.cli import main
from fedalign.report.runs import build_page
from tests import toys

SETTINGS = {"eval.clients": True, "barrier.every": 2, "client.lr": 0.003}


def test_a_frame_and_figures_of_one_run(tmp_path):
    run = toys.run(tmp_path, SETTINGS)
    frame = run.frame().set_index("round")
    assert frame["client_accuracy.worst"].tolist() == [line["client_accuracy"]["worst"] for line in run.metrics]
    assert frame["barrier.fusion.loss"].isna().tolist() == [True, False, False]
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["report", str(tmp_path), "--pdf"])
    assert (tmp_path / "plots/each-clients-accuracy.pdf").read_bytes().startswith(b"%PDF")
    titles = [chart.title for chart in build_page([run]).charts]
    assert len(list(tmp_path.glob("plots/*.pdf"))) == len(titles)
    assert run.metrics[-1]["barrier"]["units_moved"]["share"] == 0 and "Units moved" not in titles


def test_weights_and_biases_gets_every_round_of_a_resumed_run(tmp_path):
    from wandb.proto.wandb_internal_pb2 import Record

    toys.run(tmp_path, {"output.wandb": True, "rounds": 2})
    run = toys.run(tmp_path, {"output.wandb": True}, resume=True)
    files, logged = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb")), {}
    for file in files:
        # A header of 7 bytes, then records that each follow a checksum, a length and a type. All fit one block.
        content, place = file.read_bytes(), 7
        while place < len(content):
            end = place + 7 + int.from_bytes(content[place + 4 : place + 6], "little")
            items, place = Record.FromString(content[place + 7 : end]).history.item, end
            row = {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}
            logged |= {row["round"]: row["accuracy"]} if row else {}
    assert len({file.name for file in files}) == 1
    assert logged == {line["round"]: line["accuracy"] for line in run.metrics}
