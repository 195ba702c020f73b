"""What a release offered is where it was, and takes the arguments that it took.

For 3b8e727 that is every name that it defined. For later ones it is every module, and what they export or document.
"""

import importlib
import inspect
import json

import pytest

import fedalign
from fedalign.config.identity import all_settings
from tests.released.recording import ROOT, arguments, flags, members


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
            elif member not in members(value):
                yield f"{name}.{member} is gone"


@pytest.mark.parametrize("release", ["3b8e727", "fd8f702"])
def test_released_names_and_arguments_remain(release):
    names = json.loads((ROOT / release / "names.json").read_bytes())
    assert [
        fault for name, shape in names.items() for fault in faults(importlib.import_module(name), shape, name)
    ] == []


@pytest.mark.parametrize("shape", [{"gone": None}, {"dumps": ["text"]}, {"dump": ["obj"]}])
def test_the_check_finds_a_lost_name_a_renamed_argument_and_a_new_required_one(shape):
    assert len(list(faults(json, shape, "json"))) == 1


def test_released_flags_and_config_keys_remain():
    released, now = json.loads((ROOT / "fd8f702/settings.json").read_bytes()), flags()
    assert [
        (command, flag) for command, had in released["flags"].items() for flag in had if flag not in now[command]
    ] == []
    # A run is known by the settings that differ from their defaults, so those may not change either.
    assert all_settings(fedalign.load_config(released["defaults"])) == all_settings(fedalign.load_config({}))
