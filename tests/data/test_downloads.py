import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from fedalign.config.data import DataSettings
from fedalign.data import load_data
from fedalign.data.catalog import CATALOG
from fedalign.data.downloads import RETRIES
from fedalign.errors import InputError
from tests.data import layouts
from tests.data.layouts import assert_holds, examples, load

DIGITS = examples(20, 10, (28, 28, 1)), examples(10, 10, (28, 28, 1), seed=1)
LAST_FILE = "t10k-labels-idx1-ubyte.gz"


class Publisher(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        content = self.server.files.get(self.path[1:])
        if content is None:
            self.send_error(404)
            return
        if self.server.busy:
            self.server.busy -= 1
            self.send_error(503)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: self.server.cut_at])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Stands in for the publishers of CIFAR-10 and MNIST."""
    site = layouts.idx(tmp_path / ".site", *DIGITS, ".gz")
    layouts.archived(layouts.cifar10_python(site, "python2"), "gztar").rename(site / "cifar-10-python.tar.gz")
    with HTTPServer(("127.0.0.1", 0), Publisher) as server:
        server.files = {file.name: file.read_bytes() for file in site.iterdir()}
        server.requests, server.cut_at, server.busy = [], None, 0
        monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda _: None))
        for name in ("cifar10", "mnist"):
            download = CATALOG[name].download
            md5 = {file: hashlib.md5(server.files[file]).hexdigest() for file in download.md5}
            download = replace(download, base_url=f"http://127.0.0.1:{server.server_port}/", md5=md5)
            monkeypatch.setitem(CATALOG, name, replace(CATALOG[name], download=download))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_an_absent_data_set_is_downloaded_once(server, tmp_path, capsys):
    for _ in range(2):
        assert_holds(load("cifar10", tmp_path))
    assert server.requests == ["/cifar-10-python.tar.gz"]
    assert not capsys.readouterr().out


def test_simultaneous_runs_share_a_download_into_the_default_root(server, tmp_path, monkeypatch):
    monkeypatch.delenv("FEDALIGN_DATA")
    monkeypatch.setenv("FEDALIGN_CACHE", str(tmp_path / "new"))
    with ThreadPoolExecutor(2) as pool:
        for data in pool.map(load_data, [DataSettings(name="mnist")] * 2):
            assert_holds(data, *DIGITS)
    assert len(server.requests) == 4
    assert (tmp_path / "new/data/MNIST/raw" / LAST_FILE).exists()


@pytest.mark.parametrize(("fault", "message"), [("altered", "MD5 hash"), ("gone", "404")])
def test_a_bad_file_is_not_kept_and_the_good_ones_are(server, tmp_path, fault, message):
    good = dict(server.files)
    server.files[LAST_FILE] = {"altered": good[LAST_FILE][::-1], "gone": None}[fault]
    with pytest.raises(InputError, match=f"{message}.*set data.root"):
        load("mnist", tmp_path)
    assert not (tmp_path / "MNIST").exists()
    server.files = good
    assert_holds(load("mnist", tmp_path), *DIGITS)
    assert len(server.requests) == 3 + (1 + RETRIES) + 1


def test_a_busy_host_is_asked_again(server, tmp_path):
    server.busy = 2
    assert_holds(load("cifar10", tmp_path))
    assert len(server.requests) == 3 and not list(tmp_path.glob("*.partial"))


def test_a_cut_or_endless_download_leaves_nothing_to_be_read(server, tmp_path, monkeypatch):
    server.cut_at = 1_000
    with pytest.raises(InputError, match="IncompleteRead"):
        load("cifar10", tmp_path)
    server.cut_at = None
    monkeypatch.setattr("fedalign.data.downloads.MAX_DOWNLOAD_BYTES", 2_000)
    with pytest.raises(InputError, match="over the limit of 2,000 bytes"):
        load("cifar10", tmp_path)
    assert not list(tmp_path.glob("cifar*")) and not list(tmp_path.glob(".*.partial/*"))
