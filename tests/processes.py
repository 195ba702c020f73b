"""Start fedalign and Flower's programs as a user would, and watch for what they leave behind."""

import os
import socket
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress

import psutil

from fedalign.config import dump_config
from tests import toys

FEDALIGN = [sys.executable, "-m", "fedalign.cli"]


class Family:
    """Processes that inherit one mark, however they detach."""

    def __init__(self, environment):
        self.mark = uuid.uuid4().hex
        path = os.pathsep.join([os.path.dirname(sys.executable), environment["PATH"]])  # noqa: PTH120
        self.environment = {**environment, "PATH": path, "PYTHONPATH": str(toys.ROOT), "TEST_FAMILY": self.mark}
        # Without this, Ray's new process titles overwrite the environment that holds the mark.
        self.environment["SPT_NOENV"] = "1"

    def start(self, command, **options):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
        return subprocess.Popen([str(word) for word in command], env=self.environment, **streams)

    def finish(self, command, **options):
        process = self.start(command, **options)
        output, _ = process.communicate(timeout=900)
        return process.returncode, output

    def alive(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_FAMILY") == self.mark and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found


@contextmanager
def family(environment=os.environ):
    members = Family(environment)
    try:
        yield members
    finally:
        while left := members.alive():
            for process in left:
                with suppress(psutil.Error):
                    process.kill()
            time.sleep(0.1)


def wait_until(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def rounds_logged(folder):
    file = folder / "metrics.jsonl"
    return file.read_bytes().count(b"\n") if file.exists() else 0


def config_file(folder, *changes):
    (folder / "experiment.toml").write_text(dump_config(toys.config(*changes)), encoding="utf-8")
    return folder / "experiment.toml"


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
