"""A secret is refused as a setting, and no message repeats it."""

import pytest

from fedalign.cli import main
from fedalign.config import load_config
from fedalign.errors import explain

SECRET = "MadeUp" * 6


@pytest.mark.parametrize(
    ("file", "arguments", "message"),
    [
        ("", ["run", "--set", f"model.args.token={SECRET}"], "model.args.token holds a secret"),
        ("", ["run", "--set", f"model.args.token {SECRET}"], "KEY=VALUE"),
        ("", ["run", "--set", f"model.pretrained=https://ada:{SECRET}@example.org/m"], "model.pretrained holds"),
        ("", ["run", "--set", f"local.args.url=https://example.org/w?a=1&sig={SECRET}"], "local.args.url holds"),
        ("", ["run", "--set", f"client.mod_args.x=hf_{SECRET}"], "client.mod_args.x holds"),
        ("", ["run", "--set", f"model.args.headers={{Authorization = '{SECRET}'}}"], "model.args.headers holds"),
        ("", ["compare", "--vary", f"strategy.args.apiKey={SECRET},other"], "strategy.args.apiKey holds"),
        (f"[partition.args]\ndb_password = '{SECRET}'", ["run"], "partition.args.db_password holds"),
        (f"[[arm]]\nlabel = 'A'\nset.model.args.use_auth_token = '{SECRET}'", ["compare"], "use_auth_token holds"),
        (f"[model.args]\ntoken = {SECRET}", ["run"], "not valid TOML"),
    ],
)
def test_a_secret_is_refused_by_name_and_never_shown(tmp_path, capsys, file, arguments, message):
    (tmp_path / "c.toml").write_text(f"rounds = 1\n{file}")
    with pytest.raises(SystemExit, match=r"^2$"):
        main([*arguments, str(tmp_path / "c.toml"), "--out", str(tmp_path / "out")])
    printed = "".join(capsys.readouterr())
    assert message in printed and SECRET not in printed
    assert not (tmp_path / "out").exists()


def test_arguments_that_only_look_like_secrets_pass():
    arguments = {"token": True, "pad_token": "[PAD]", "class_token": True, "max_tokens": 9, "key": "pixels"}
    arguments |= {"url": "https://example.org:8080/weights?revision=main", "repository": "ssh://git@example.org/m"}
    assert load_config({"model.args": arguments}).model.args == arguments


def test_a_librarys_error_loses_the_secrets_that_it_quotes(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    text = f"refused {SECRET} at https://ada:opensesame@example.org with password='a b', pad_token=0"
    told = explain(OSError(text)).splitlines()
    assert told == ["OSError: refused *** at https://***@example.org with password=***, pad_token=0"] * 2
