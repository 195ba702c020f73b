"""Smaller uploads in a run: what is sent, what is counted, and what the server makes of it."""

import pytest
import torch
from flwr.app import Context, RecordDict
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents

from fedalign.clients import client_app
from fedalign.errors import InputError, RunError
from fedalign.runs.checkpoint import read_checkpoint
from fedalign.runs.experiment import Experiment
from fedalign.strategies import FedPFN
from tests import toys
from tests.engines.test_nodes import Nodes, run_on

PARTS, HEADER = "tests.uploads.parts", 128
MASKED = {"strategy.name": "fedpfn", "rounds": 1}


def first_weights(*changes):
    experiment = Experiment(toys.config(*changes))
    return experiment.initial_state(experiment.seeded_model())


def free_entries(weights, number=1):
    return sum(int((~frozen).sum()) for frozen in FedPFN().mask(number).frozen(weights).values())


class Wire(Nodes):
    """Passes each reply through the bytes that a SuperLink carries, and adds up the arrays that count."""

    def __init__(self):
        super().__init__([10], lambda *_: None)
        self.size = self.rest = 0

    def send_and_receive(self, messages, *, timeout):
        for reply in super().send_and_receive(messages, timeout=timeout):
            pieces = {key: piece.deflate() for key, piece in get_all_nested_objects(reply).items()}
            total, reply = sum(map(len, pieces.values())), inflate_object_from_contents(reply.object_id, pieces)
            arrays = [array for record in reply.content.array_records.values() for array in record.values()]
            self.rest = max(self.rest, bool(arrays) * total - sum(len(array.data) for array in arrays))
            sent = [one for key, one in reply.content.array_records.items() if not key.endswith("/client-state")]
            self.size += sum(len(array.data) for record in sent for array in record.values())
            yield reply


@pytest.mark.parametrize("model", ["normalised_convnet", "Awkward"])
def test_fedpfn_sends_its_free_entries_and_gives_the_model_of_whole_arrays(tmp_path, model):
    settings = {"model.name": f"tests.toys:{model}", "rounds": 2, "barrier.every": 2, "barrier.pairs": 1}
    lean = run_on(wire := Wire(), tmp_path / "lean", settings | {"strategy.name": "fedpfn"})
    whole = toys.run(tmp_path / "whole", settings, {"strategy.name": f"{PARTS}:ReadsReplies"})
    assert lean.model_path.read_bytes() == whole.model_path.read_bytes()
    assert lean.metrics[-1]["barrier"] == whole.metrics[-1]["barrier"]
    assert whole.metrics[0]["bytes_up"] == whole.metrics[0]["bytes_down"]
    assert sum(line["bytes_up"] for line in lean.metrics) == wire.size < 2 * 0.6 * whole.metrics[0]["bytes_up"]


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({}, lambda free: 4 * free + HEADER),
        ({"upload.name": "quantise"}, lambda free: 2 * -(-free // 8) + 8 * -(-free // 256) + 2 * HEADER),
        ({"upload.name": "top-k", "upload.share": 0.1}, lambda free: 8 * round(free / 10) + 2 * HEADER),
        ({"upload.name": f"{PARTS}:RandomK", "upload.args.share": 0.25}, lambda free: 4 * (free // 4) + HEADER),
        ({"upload.name": "top-k", "strategy.mask_ratio": 1}, lambda free: HEADER),
    ],
    ids=["none", "quantise", "top-k", "own", "all-frozen"],
)
def test_the_count_is_what_crosses_flowers_wire(tmp_path, settings, size):
    sent = run_on(wire := Wire(), tmp_path / "wire", MASKED | settings)
    assert sent.metrics[0]["bytes_up"] == wire.size == 4 * size(free_entries(first_weights()))
    # The envelope, the metrics, and each piece's name and hash.
    assert 0 < wire.rest < 5000
    toys.assert_same(sent, toys.run(tmp_path / "embedded", MASKED, settings))


def test_top_k_sends_the_largest_free_entries_of_the_delta_and_what_it_kept(tmp_path):
    one = {"partition.name": "iid", "partition.clients": 1, "strategy.name": "fedpfn"}
    top = {"upload.name": "top-k", "upload.share": 0.1}
    start = first_weights()

    def flat(state):
        return torch.cat([state[name].flatten() for name in start])

    # With one client, a round without the codec from the same checkpoint gives its delta.
    before, kept = flat(start), 0
    for number in (1, 2):
        if number == 2:
            for file in ("checkpoint.safetensors", "metrics.jsonl"):
                (tmp_path / "plain" / file).write_bytes((tmp_path / "top" / file).read_bytes())
        plain = toys.run(tmp_path / "plain", one, {"rounds": number}, resume=number == 2)
        run = toys.run(tmp_path / "top", one, top, {"rounds": number}, resume=number == 2)
        wanted, free = flat(toys.weights(plain)) - before + kept, ~flat(FedPFN().mask(number).frozen(start))
        largest = (wanted.abs() * free).argsort(descending=True)[: round(int(free.sum()) / 10)]
        sent = torch.zeros_like(wanted).index_copy(0, largest, wanted[largest])
        before, kept = before + sent, wanted - sent
        torch.testing.assert_close(flat(toys.weights(run)), before)
        torch.testing.assert_close(flat(read_checkpoint(run.path / "checkpoint.safetensors").parts["upload/0"]), kept)


@pytest.mark.parametrize(
    "settings",
    [
        {"model.name": "tests.toys:Awkward", "strategy.name": "fedpnu"},
        {"model.norm": "batch", "strategy.name": "fedper"},
        {"strategy.name": "local"},
        MASKED | {"client.independent_init": True},
        MASKED | {"client.mods": [f"{PARTS}:shifts_the_head", f"{PARTS}:widens_the_head"]},
    ],
    ids=["tied", "kept-local", "local", "own-starts", "mod"],
)
def test_a_codec_that_loses_nothing_changes_nothing(tmp_path, settings):
    plain = toys.run(tmp_path / "plain", {"rounds": 2}, settings)
    coded = toys.run(tmp_path / "coded", {"rounds": 2, "upload.name": "top-k", "upload.share": 1}, settings)
    torch.testing.assert_close(toys.weights(coded), toys.weights(plain))


@pytest.mark.parametrize(
    ("key", "idle", "moving"),
    [("local.name", "Idle", "MovesEverything"), ("client.mods", "reads_the_head", "shifts_the_head")],
)
def test_frozen_entries_are_sent_only_if_a_users_code_moved_them(tmp_path, key, idle, moving):
    settings = MASKED | {"strategy.mask_ratio": 0.9}
    [still], [moved] = (
        toys.run(tmp_path / name, settings, {key: f"{PARTS}:{name}"}).metrics for name in (idle, moving)
    )
    assert still["bytes_up"] < still["bytes_down"] / 8
    assert moved["bytes_up"] == moved["bytes_down"]


def test_a_mod_that_changes_a_type_sends_whole_arrays(tmp_path):
    [line] = toys.run(tmp_path, MASKED, {"client.mods": f"{PARTS}:widens_the_head"}).metrics
    assert line["bytes_up"] == line["bytes_down"] + 4 * 3 * 4


def test_the_train_function_gives_a_users_clientapp_whole_arrays(tmp_path):
    class OwnApp(Nodes):
        def send_and_receive(self, messages, *, timeout):
            for message in messages:
                if message.metadata.message_type == "train":
                    yield client_app.train(message, Context(1, 10, {}, RecordDict(), {}))
                else:
                    yield from super().send_and_receive([message], timeout=timeout)

    own = run_on(OwnApp([10], lambda *_: None), tmp_path / "own", MASKED)
    assert own.metrics[0]["bytes_up"] == own.metrics[0]["bytes_down"]
    assert own.model_path.read_bytes() == toys.run(tmp_path / "ours", MASKED).model_path.read_bytes()
    with pytest.raises(RunError, match="a client sent its weights whole"):
        run_on(OwnApp([10], lambda *_: None), tmp_path / "coded", MASKED | {"upload.name": "quantise"})


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"upload.name": f"{PARTS}:Idle"}, InputError, "not a subclass of fedalign.codecs.Codec"),
        ({"upload.name": f"{PARTS}:OneWay"}, InputError, "has no method `decode`"),
        ({"upload.name": f"{PARTS}:RandomK", "upload.args.bits": 2}, InputError, "'bits'"),
        ({"upload.name": "top-k", "strategy.name": f"{PARTS}:ReadsReplies"}, InputError, "needs whole arrays"),
        ({"upload.name": "top-k", "client.mods": f"{PARTS}:drops_the_head"}, RunError, "changed the names or shapes"),
        ({"upload.name": f"{PARTS}:Short"}, RunError, "must return a vector of 915 entries"),
        ({"upload.name": f"{PARTS}:Bare"}, RunError, "must return a dict"),
        ({"upload.name": f"{PARTS}:Brain"}, RunError, "Flower cannot carry"),
    ],
)
def test_a_codec_that_cannot_work_is_refused_by_name(tmp_path, settings, error, message):
    with pytest.raises(error, match=message):
        toys.run(tmp_path, settings)
