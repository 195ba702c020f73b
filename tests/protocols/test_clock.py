"""The simulated clock, against times worked out by hand."""

import time

import pytest

from fedalign.errors import InputError
from fedalign.strategies.clock import read_devices
from tests import toys

# Four clients of 30 examples, and a model of 915 weights in 6 arrays with a header of 128 bytes each.
EQUAL = {"partition.name": "iid", "rounds": 2}
POLLED = {"strategy.sampler": "power-of-choice", "strategy.candidates": 4, "strategy.fraction": 0.25}
MEGABITS = 8 * (4 * 915 + 6 * 128) / 1e6


def times(result):
    return [line["clock"] for line in result.metrics]


def test_a_round_lasts_as_long_as_its_slowest_client_and_no_time_is_slept(tmp_path, monkeypatch):
    (tmp_path / "devices.csv").write_text("slowness,megabits_up\n1,1e-6\n4,1\n1,1\n2,1\n")
    settings = {"clock.file": str(tmp_path / "devices.csv"), "clock.megabits_down": 2, "clock.seconds_per_example": 10}
    with monkeypatch.context() as patch:
        patch.delattr(time, "sleep")
        timed = toys.run(tmp_path / "timed", EQUAL, settings, {"client.epochs": 2})
    slowest = MEGABITS / 2 + 2 * 30 * 10 + MEGABITS / 1e-6
    assert times(timed) == pytest.approx([slowest, 2 * slowest], rel=1e-12)
    plain = toys.run(tmp_path / "plain", EQUAL, {"client.epochs": 2})
    assert "clock" not in plain.metrics[0]
    assert plain.model_path.read_bytes() == timed.model_path.read_bytes()


@pytest.mark.parametrize(
    ("settings", "seconds"),
    [
        # An epoch of 8, 8, 8 and 6 examples, and two more batches.
        ({"client.steps": 6}, 0.46),
        ({"protocol.name": "gossip", "clock.megabits_up": 1, "clock.megabits_down": 4}, 0.3 + 2.5 * MEGABITS),
        # All four candidates download and score the model, and then one of them trains.
        (POLLED | {"clock.megabits_down": 1}, MEGABITS + 0.1 + 0.3),
        ({"strategy.name": "centralised", "clock.spread": 2, "clock.megabits_up": 1}, 1.2),
    ],
)
def test_a_turn_takes_the_examples_trained_and_the_bytes_sent(tmp_path, settings, seconds):
    assert times(toys.run(tmp_path, EQUAL, {"clock.spread": 0}, settings)) == pytest.approx([seconds, 2 * seconds])


@pytest.mark.parametrize(
    "text",
    [
        "slowness,megabits_up,\n1.5,10,\n2,20,",
        '\ufeff"Client";"Slowness";"Megabits up"\r\n1;2;20\r\n0;1.5;10\r\n;;\r\n',
        "\nmegabits_up\tslowness\n10\t 1.5\n\n2e1\t2\n",
    ],
)
def test_a_file_of_devices_is_read_as_users_save_it(tmp_path, text):
    (tmp_path / "devices.csv").write_bytes(text.encode())
    columns = read_devices(str(tmp_path / "devices.csv"), 2)
    assert {name: one.tolist() for name, one in columns.items()} == {"slowness": [1.5, 2], "megabits_up": [10, 20]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "should begin with a header"),
        ("speed\n1\n2\n", "it has 'speed'"),
        ("slowness\n1\n", "1 rows under its header, and the run has 2 clients"),
        ("slowness\n1\n0\n", "row 3: slowness is '0'"),
        ("slowness\n1,5\n2\n", "row 2, has 2 cells"),
        ("client;slowness\n0;1,5\n1;2\n", "row 2: slowness is '1,5'"),
        ("client,slowness\n1,1\n2,1\n", "no row for client 0"),
    ],
)
def test_a_bad_file_of_devices_is_refused(tmp_path, text, message):
    (tmp_path / "devices.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_devices(str(tmp_path / "devices.csv"), 2)


def test_a_setting_that_the_file_overrules_is_refused(tmp_path):
    (tmp_path / "devices.csv").write_text("slowness\n1\n1\n1\n1\n")
    with pytest.raises(InputError, match=r"clock\.spread does nothing"):
        toys.run(tmp_path / "run", {"clock.file": str(tmp_path / "devices.csv"), "clock.spread": 1})
