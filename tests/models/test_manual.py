"""The manual's recipes for text run on tiny stand-ins, and its code loads their exports."""

import re
import shlex

import pytest
import torch

from tests import tables, toys
from tests.models import zoo


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_from_a_table_and_from_text_files_to_plain_peft_and_transformers(tmp_path, monkeypatch, capsys):
    pytest.importorskip("peft")
    monkeypatch.chdir(tmp_path)
    training, using = ((toys.ROOT / "docs" / name).read_text("utf-8") for name in ("pretrained.md", "export.md"))
    for content, file in re.findall(r"```toml\n(# (\w+\.toml)\n.*?)```", training, re.DOTALL):
        (tmp_path / file).write_text(content)
    zoo.language(tmp_path / "distilbert/distilbert-base-uncased", "DistilBertModel", zoo.SIZES | {"hidden_dim": 8})
    zoo.language(tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct", "LlamaForCausalLM", zoo.MLP, {"single": "$A"})
    rows = {"client": ["a", "b"] * 15, "text": zoo.sentences(30, 0), "label": zoo.CLASSES * 10}
    tables.write_csv(tmp_path / "texts.csv", rows)
    tables.write_csv(tmp_path / "new.csv", {"text": ["a cat sat"]})
    (tmp_path / "plays").mkdir()
    for seed in range(2):
        (tmp_path / f"plays/{seed}.txt").write_text(" ".join(zoo.sentences(40, seed)))
    quick = ["rounds=1", "engine.workers=0", "barrier.points=3", "output.report=false"]
    for line in re.findall(r"^fedalign (?!run finetune)(.*)", training + using, re.MULTILINE):
        assert zoo.command(*shlex.split(line), *(f"--set={one}" for one in quick if line.startswith("run"))) == 0
    capsys.readouterr()
    names = {}
    for code in re.findall(r"```python\n(.*?)```", using, re.DOTALL):
        exec(code, names)
    torch.testing.assert_close(names["outputs"].logits, names["logits"], atol=1e-4, rtol=0)
    assert capsys.readouterr().out.startswith("the cat") and "pairs" in names["run"].metrics[-1]["barrier"]
    best = zoo.CLASSES[names["logits"][0].argmax()]
    assert (tmp_path / "labels.csv").read_text().startswith(f"row,prediction,probability\n2,{best},")
