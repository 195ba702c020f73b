import re

import pytest

from fedalign.config import Config, dump_config, load_config, ready_configs, reference
from fedalign.config.identity import effective_settings
from fedalign.config.keys import all_keys
from fedalign.config.loading import parse_config
from fedalign.errors import InputError
from tests.toys import ROOT

CLEAN = '[data]\nname = "cifar10"\n[strategy]\nname = "fedpnu"\nmask_ratio = 0.25\n[client]\nlr = 0.001\n'


def load_bytes(folder, content):
    (folder / "c.toml").write_bytes(content)
    return load_config(folder / "c.toml")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("cifar10", "CIFAR-10").replace("fedpnu", "Fed_PNU").encode(),
        CLEAN.replace("mask_ratio", "mask-ratio").replace("[client]", "[Client]").encode(),
        CLEAN.replace("0.001", '"1e-3"').encode(),
    ],
)
def test_ordinary_forms_give_the_clean_files_settings(tmp_path, content):
    config = load_bytes(tmp_path, content)
    assert (config.data.name, config.strategy.name) == ("cifar10", "fedpnu")
    assert (config.strategy.mask_ratio, config.client.lr) == (0.25, 0.001)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[strategy]\nmask_ration = 0.1", "did you mean 'strategy.mask_ratio'"),
        (b"[client]\nlearning_rate = 0.1", "did you mean 'client.lr'"),
        (b"alpha = 0.1", "did you mean 'partition.alpha'"),
        (b"[strategy]\nmask_ratio = 0.1\nmask-ratio = 0.2", "set twice"),
        (b"[strategy]\nmask_ratio = 40", "strategy.mask_ratio = 40: should be less than or equal to 1"),
        (b"[strategy]\nname = 'fedpnf'", "did you mean 'fedp"),
        (b"[strategy]\nname = 'fedpfn'\nprune = true", "mask_every = 0"),
        (b"[strategy]\ncorrection = 'scaffold'", 'strategy.correction no longer exists; add .*"scaffold".* local.name'),
        (b"[strategy]\nprox-mu = 0.1", "strategy.prox_mu no longer exists; set local.fedprox.mu"),
        (b"[client]\nregularizer_strength = 0.1", "set local.l2.strength"),
        (b"[client]\nlr = '0,1'", "client.lr = '0,1'"),
        (b"[client]\nlr = nan", "finite"),
        (b"\n", "is empty"),
        (b"rounds = true", "not true or false"),
        (b"rounds = 2.5", "rounds = 2.5"),
        (b"[partition]\nclients = 10_000_000", "less than or equal to 1000000"),
        (b"[data]\nname = cifar10", "line 2"),
        ("seed = 1\nrounds =\xa02".encode(), r"line 2.* in 'rounds =\\xa02'"),
        (b"[engine]\nworkers = 'all'", 'from 0 to 1024, or "auto"'),
        (b"[[arm]]\nlabel = 'A'\n[[arm]]\nset.seed = 1", r"\[\[arm\]\] number 2, label"),
        (b"seed = 1\n# caf\xe9", "line 2 is not UTF-8"),
        pytest.param(CLEAN.encode("utf-16"), "save the file as UTF-8", id="utf-16"),
        pytest.param(b"#" * (2**20 + 1), "at most 1 MiB", id="huge"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load_bytes(tmp_path, content)


def test_paths_start_at_the_file_or_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/ada")
    config = load_bytes(tmp_path / "sub", b"data.root = 'images'\nmodel.init = '~/m.pt'")
    assert (config.data.root, config.model.init) == (str(tmp_path / "sub/images"), "/home/ada/m.pt")
    assert load_config(config, ["data.root=2024"]).data.root == str(tmp_path / "2024")


def test_overrides_take_toml_values_and_bare_words():
    config = load_config(
        {}, ["strategy=FedAvg", "reset.name=[snr, head]", "model.args.Depth=3", "data.normalize=false"]
    )
    assert (config.strategy.name, config.reset.name) == ("fedavg", ["snr", "head"])
    assert (config.model.args, config.data.normalize) == ({"Depth": 3}, False)
    with pytest.raises(InputError, match="KEY=VALUE"):
        load_config({}, ["rounds"])


def test_a_word_in_place_of_a_number_takes_any_case():
    config = load_config({}, ["engine.workers=AUTO", "reset.every=Task"])
    assert (config.engine.workers, config.reset.every) == ("auto", "task")


def test_an_argument_that_toml_cannot_hold_is_refused():
    with pytest.raises(InputError, match=r"model\.args\.weights = None"):
        load_config({"model.args": {"weights": None}})


def test_a_split_file_gives_the_number_of_clients(tmp_path):
    (tmp_path / "split.json").write_text("[[0, 1], [2], [3]]")
    assert load_bytes(tmp_path, b"[partition]\nname = 'file'\nfile = 'split.json'").partition.clients == 3


@pytest.mark.parametrize("name", ready_configs())
def test_every_ready_config_loads_and_survives_a_round_trip(name):
    config = load_config(name)
    assert parse_config(dump_config(config)) == config
    arms = [(effective_settings(load_config(config, arm.set)), arm.tune) for arm in config.arm]
    assert all(arms.count(arm) == 1 for arm in arms)


def test_the_combination_is_one_method_in_every_ready_config():
    methods = {
        name: (one.strategy.name, one.strategy.aggregator, one.strategy.server_momentum, *one.local.name)
        for name in ready_configs()
        for arm in load_config(name).arm
        if arm.label == "Combination"
        for one in [load_config(name, arm.set)]
    }
    assert "authors-cifar10" in methods
    assert methods == dict.fromkeys(methods, ("fedavg", "fedavgm", 0.6, "logit-adjust", "centre"))


def test_unused_settings_are_no_part_of_a_runs_identity():
    def identity(*settings):
        return effective_settings(load_config({}, settings))

    unused = ("strategy.mask_ratio=0.1", "reset.redo.tau=0.5", "engine.workers=7", "local.fedprox.mu=1")
    assert identity("strategy=fedavg", *unused) == {}
    assert identity("strategy=fedprox") == identity("strategy=fedavg", "local.name=fedprox")
    assert identity("reset=shrink-perturb", "reset.shrink-perturb.shrink=0.5")["reset.shrink_perturb.shrink"] == 0.5
    assert identity("strategy=fedpfn", "strategy.mask_ratio=0.1")["strategy.mask_ratio"] == 0.1


def test_the_reference_is_current_and_explains_every_key():
    page = reference.render()
    assert (ROOT / "docs/config.md").read_text(encoding="utf-8") == page, "run `make docs`"
    assert not [row for row in page.splitlines() if row.endswith("|  |")]
    sections = dict(part.split("\n", 1) for part in page.split("\n## ")[1:])
    for table, _, name in (key.rpartition(".") for key in all_keys(Config) if key != "arm"):
        assert re.search(f"^(\\| |As in .*)`{name}`", sections[f"`[{table}]`" if table else "Top level"], re.MULTILINE)
