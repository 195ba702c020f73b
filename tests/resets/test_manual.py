"""The examples in docs/continual.md run."""

import re
import tomllib
from pathlib import Path

from fedalign.config.loading import load_config
from tests.resets.rig import Rig, counts, one_layer

PAGE = (Path(__file__).parents[2] / "docs" / "continual.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(f"```{language}\n(.*?)```", PAGE, flags=re.DOTALL)


def test_the_configs_choose_resets():
    assert [len(load_config(tomllib.loads(block)).reset.chosen) for block in blocks("toml")] == [1, 2, 1]


def test_the_users_own_reset(tmp_path, monkeypatch):
    (tmp_path / "my_resets.py").write_text(blocks("python")[0], encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    rig = Rig(one_layer, tomllib.loads(blocks("toml")[-1])["reset"])
    assert rig.chosen(5, counts([50, 1, 50, 3])) == [1]
