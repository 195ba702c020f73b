import re
from pathlib import Path

import torch

from fedalign import fusion
from fedalign.cli.merging.methods import METHODS as MERGES
from fedalign.config.schema import ALIGNMENTS
from fedalign.fusion.alignment import METHODS

MANUAL = (Path(__file__).parents[2] / "docs" / "fusion.md").read_text(encoding="utf-8")


def test_the_examples_run_and_do_what_they_say():
    names = {}
    with torch.random.fork_rng([]):
        for example in re.findall(r"```python\n(.*?)```", MANUAL, flags=re.DOTALL):
            exec(example, names)
    assert names["after"].loss_barrier < names["before"].loss_barrier / 2
    assert names["merged"].accuracy > 0.9


def test_every_public_name_is_in_the_api_reference():
    assert "::: fedalign.fusion\n" in (Path(__file__).parents[2] / "docs/api.md").read_text(encoding="utf-8")
    # The reference leaves out what has no docstring.
    assert [name for name in fusion.__all__ if not getattr(fusion, name).__doc__] == []


def test_every_alignment_is_documented():
    assert METHODS == ALIGNMENTS
    assert [name for name in METHODS if f"`{name}`" not in MANUAL] == []


def test_every_merge_method_is_documented():
    assert [name for name in MERGES if f"`{name}`" not in MANUAL] == []
