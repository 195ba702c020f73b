"""Every name that release 3b8e727 defined is where it was, and takes the arguments that it took."""

import importlib
import inspect
import json
from pathlib import Path

import pytest

from tests.released.cases import arguments

NAMES = json.loads((Path(__file__).with_name("3b8e727") / "names.json").read_bytes())


def faults(value, shape, name):
    if isinstance(shape, list):
        added = [each for each in inspect.signature(value).parameters.values() if each.name not in ("self", *shape)]
        required = [each for each in added if each.default is each.empty and each.kind != each.VAR_KEYWORD]
        if arguments(value)[: len(shape)] != shape or required:
            yield f"{name} took {shape}, and takes {arguments(value)}"
    elif isinstance(shape, dict):
        for member, inner in shape.items():
            if hasattr(value, member):
                yield from faults(getattr(value, member), inner, f"{name}.{member}")
            else:
                yield f"{name}.{member} is gone"


def test_released_names_and_arguments_remain():
    assert [
        fault for name, shape in NAMES.items() for fault in faults(importlib.import_module(name), shape, name)
    ] == []


@pytest.mark.parametrize("shape", [{"gone": None}, {"dumps": ["text"]}, {"dump": ["obj"]}])
def test_the_check_finds_a_lost_name_a_renamed_argument_and_a_new_required_one(shape):
    assert len(list(faults(json, shape, "json"))) == 1
