"""Read a config from a file, a ready experiment's name or a mapping, and apply overrides."""

import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from fedalign.config.base import as_list, nearest, squash
from fedalign.config.keys import all_keys, canonical_key, check_no_secret, flatten, nest
from fedalign.config.schema import Config
from fedalign.config.split_file import read_split_file
from fedalign.config.tasks import check_task
from fedalign.errors import InputError
from fedalign.runs.migrations.settings import migrated_config
from fedalign.util.secrets import redacted

MAX_CONFIG_BYTES = 1 << 20
PATH_KEYS = ("data.root", "partition.file", "model.init", "clock.file", "protocol.graph_file")

ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str]
Overrides = Mapping[str, Any] | Iterable[str]


def load_config(source: ConfigSource, overrides: Overrides = ()) -> Config:
    """Load and validate a config. Raises InputError for a bad one.

    A relative path in a file is taken from the file's folder; any other, from the working directory.

    Args:
        source: A TOML file, a ready experiment's name, a folder holding `config.toml`, a mapping or a `Config`.
        overrides: Settings that replace the source's, as "key=value" strings or a mapping from dotted keys.

    Examples:
        >>> config = load_config({"rounds": 5, "client": {"lr": 0.1}}, ["client.lr=0.01"])
        >>> config.rounds, config.client.lr
        (5, 0.01)
    """
    if isinstance(source, Config):
        settings = settings_of(source)
    else:
        folder = Path.cwd() if isinstance(source, Mapping) else find_config(source).resolve().parent
        settings = with_absolute_paths(written_settings(source), folder)
    settings |= with_absolute_paths(read_overrides(overrides), Path.cwd())
    try:
        config = Config.model_validate(nest(settings))
    except ValidationError as error:
        raise InputError(_describe(error)) from None
    _check_arguments(settings)
    check_task(config)
    if config.partition.name == "file" and config.partition.file and "partition.clients" not in settings:
        return load_config(config, {"partition.clients": len(read_split_file(Path(config.partition.file)))})
    return config


def settings_of(config: Config) -> dict[str, Any]:
    """The dotted keys that load back to `config`. What its optimiser filled in is left out, to follow a new one."""
    return flatten(config.model_dump(exclude_none=True, exclude={"client": config.client.from_optimizer}))


def read_overrides(overrides: Overrides) -> dict[str, Any]:
    """`overrides`, in any form that `load_config` takes, as a mapping from dotted keys in the schema's spelling."""
    if not isinstance(overrides, Mapping):
        overrides = dict(map(parse_assignment, [overrides] if isinstance(overrides, str) else overrides))
    return flatten(overrides)


def written_settings(source: ConfigSource) -> dict[str, Any]:
    """The settings that `source` gives itself, and does not leave to the defaults, by dotted key."""
    if isinstance(source, Config):
        return flatten(source.model_dump(exclude_unset=True, exclude_none=True))
    if isinstance(source, Mapping):
        return flatten(source)
    path = find_config(source)
    try:
        return flatten(migrated_config(_read_toml(path), path.parent))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def dump_config(config: Config) -> str:
    """Return TOML text that loads back to `config`. TOML has no null, so unset keys are left out."""
    return tomli_w.dumps(config.model_dump(exclude_none=True, exclude=None if config.arm else {"arm"}))


def parse_config(text: str) -> Config:
    """The inverse of `dump_config`."""
    return load_config(tomllib.loads(text))


def ready_configs() -> dict[str, Path]:
    """The config file of each ready experiment that ships with fedalign, by name."""
    package = Path(__file__).resolve().parents[1]
    # A wheel holds them inside the package; a checkout, beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def find_config(source: str | os.PathLike[str]) -> Path:
    """The TOML file that `source` names, as a file, a ready experiment or a folder."""
    path = Path(source).expanduser()
    if path.is_file():
        return path
    ready = ready_configs()
    for name, file in ready.items():
        if squash(name) == squash(str(source).removesuffix(".toml")):
            return file
    if (path / "config.toml").is_file():
        return path / "config.toml"
    guess = nearest(path.stem, ready)
    hint = f"did you mean {guess!r}?" if guess else "`fedalign list` shows the ready ones"
    raise InputError(f"no config file or ready experiment {redacted(str(source))!r}; {hint}")


def parse_assignment(text: str) -> tuple[str, Any]:
    """The dotted key and the value in "KEY=VALUE"."""
    key, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"expected KEY=VALUE, as in client.lr=0.01, not {redacted(text).split(' ')[0]!r}")
    key, parsed = canonical_key(key), parse_value(value)
    check_no_secret(key, parsed)
    return key, value.strip() if key in PATH_KEYS and not isinstance(parsed, str) else parsed


def parse_value(text: str) -> Any:
    """A TOML value, a bare word, or a bracketed list of bare words."""
    text = text.strip()
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        if text.startswith("[") and text.endswith("]") and "[" not in text[1:]:
            return [parse_value(item) for item in text[1:-1].split(",")]
        return text


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise InputError(f"a config may hold at most {MAX_CONFIG_BYTES >> 20} MiB")
        text = path.read_text(encoding="utf-8-sig")
        if not text.strip():
            raise InputError("the file is empty")
        return tomllib.loads(text)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line} is not UTF-8 text; save the file as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        # Quoting the line shows what an editor does not, as a no-break space.
        place = re.search(r"at line (\d+)", str(error))
        quoted = " in " + repr(redacted(text.split("\n")[int(place[1]) - 1][:1000])[:120]) if place else ""
        raise InputError(
            f"not valid TOML: {error}{quoted}. "
            "Words need straight quotes, and a path with backslashes needs 'single' ones"
        ) from None


def with_absolute_paths(tables: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """`tables` by dotted key, with relative paths taken from `folder`."""
    flat = flatten(tables)
    for key in PATH_KEYS:
        if key in flat:
            flat[key] = _absolute(flat[key], folder)
    if isinstance(flat.get("arm"), list):
        flat["arm"] = [_arm(arm, folder) for arm in flat["arm"]]
    return flat


def _arm(arm: Any, folder: Path) -> Any:
    if not isinstance(arm, Mapping):
        return arm
    parts = {squash(name): part for name, part in arm.items()}
    keys = as_list(parts.get("tune", {}))
    if all(isinstance(key, str) for key in keys):
        parts["tune"] = {key: [] for key in keys}
    return {
        name: with_absolute_paths(part, folder) if isinstance(part, Mapping) else part for name, part in parts.items()
    }


def _absolute(value: Any, folder: Path) -> Any:
    if isinstance(value, list):
        return [_absolute(item, folder) for item in value]
    if isinstance(value, str | os.PathLike):
        return os.path.normpath(folder / os.path.expanduser(os.path.expandvars(value)))  # noqa: PTH111
    return value


def _check_arguments(settings: Mapping[str, Any]) -> None:
    """From Python a keyword argument can be any object, but the config is saved and sent as TOML."""
    for key, value in settings.items():
        if "args." in key:
            try:
                tomli_w.dumps({"value": value})
            except TypeError:
                raise InputError(f"{key} = {value!r}: TOML cannot hold this; pass it inside a factory") from None


def _describe(error: ValidationError) -> str:
    known = set(all_keys()) - {"arm"}
    problems: dict[str, str] = {}
    for problem in error.errors():
        parts = [str(part) for part in problem["loc"]]
        if parts[0] == "arm" and len(parts) > 1:
            parts = [f"[[arm]] number {int(parts[1]) + 1}" + "".join(f", {part}" for part in parts[2:])]
        prefixes = (".".join(parts[:length]) for length in range(1, len(parts) + 1))
        key = next((prefix for prefix in prefixes if prefix in known), ".".join(parts))
        message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        given = "" if isinstance(problem["input"], dict) else f" = {problem['input']!r}"
        problems.setdefault(key, f"{key}{given}: {message}")
    return "\n".join(problems.values())
