"""The examples in docs/protocols.md run."""

import re
import tomllib

from fedalign.config.protocol import ProtocolSettings
from fedalign.simulation.result import load_run
from fedalign.strategies.clock import read_devices
from fedalign.strategies.protocols.graphs import configured_graph
from tests.test_docs import page, succeed  # noqa: F401
from tests.toys import ROOT

PAGE = (ROOT / "docs" / "protocols.md").read_text(encoding="utf-8")


def test_each_run_has_what_the_page_says(page):  # noqa: F811
    commands = [command for command in page("protocols.md") if command[0] == "run"]
    for index, command in enumerate(commands):
        succeed([*command, "--out", str(index)], "barrier.every=0", "model.depth=2")
    timed, buffered, gossip, anchored, in_turn, deadline = (load_run(str(index)) for index in range(len(commands)))
    assert timed.metrics[-1].keys() >= {"clock"} and buffered.metrics[-1].keys() >= {"staleness", "max_staleness"}
    assert gossip.metrics[-1].keys() >= {"average_accuracy", "node_distance"}
    assert anchored.model_path.read_bytes() != timed.model_path.read_bytes() != in_turn.model_path.read_bytes()
    assert [line["clock"] for line in deadline.metrics] == [20, 40]


def test_the_graphs_and_the_devices_are_read(tmp_path):
    generator = "\n".join(re.findall(r"`(graph(?:_args)? = [^`]*(?:regular_graph\"|}))`", PAGE))
    assert configured_graph(ProtocolSettings(**tomllib.loads(generator)), 10, 0).number_of_edges() == 20
    (tmp_path / "devices.csv").write_text(re.findall(r"```text\n(.*?)```", PAGE, re.DOTALL)[0])
    assert read_devices(str(tmp_path / "devices.csv"), 2)["slowness"].tolist() == [1, 4.5]
