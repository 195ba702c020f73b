import pytest

from fedalign.comparison.planning import make_plan, read_grid
from fedalign.config import load_config
from fedalign.errors import InputError

ARMS = [
    {"label": "Plain", "set": {"strategy": "fedavg"}},
    {"label": "Slow", "set": {"strategy": "fedavg", "client.lr": 0.001}},
    {"label": "Masked", "set": {"strategy": "fedpfn"}, "tune": {"strategy.mask_ratio": [0.2, 0.4]}},
]


def plan(vary=(), tune=(), arms=(), **options):
    defaults = {"name": "", "seeds": 2, "tune_seeds": 1, "baseline": None, "target": None, "overridden": set()}
    config = load_config({"arm": list(arms)})
    return make_plan(
        config, vary=read_grid(vary, "--vary"), tune=read_grid(tune, "--tune", is_tuned=True), **defaults | options
    )


def rows(plan):
    return [(row.group, row.arm, row.baseline) for row in plan.rows]


def test_values_split_only_at_top_level_commas():
    grid = read_grid(["reset=none,[snr,redo]", "client.LR= 1e-3, 0.1,", "data.root='a,b',bob's,c"], "--vary")
    assert grid == {
        "reset.name": ["none", ["snr", "redo"]],
        "client.lr": [0.001, 0.1],
        "data.root": ["a,b", "bob's", "c"],
    }


def test_strategies_are_the_arms_and_other_keys_the_groups():
    made, _ = plan(["partition.alpha=0.5,0.1", "strategy=FedAvg,fedpfn,fedavg"])
    assert rows(made) == [
        ("partition.alpha=0.5", "fedavg", True),
        ("partition.alpha=0.5", "fedpfn", False),
        ("partition.alpha=0.1", "fedavg", True),
        ("partition.alpha=0.1", "fedpfn", False),
    ]


@pytest.mark.parametrize("baseline", ["0.1", "alpha=0.1", "partition.alpha=0.1"])
def test_a_baseline_chooses_the_key_that_gives_the_arms(baseline):
    made, _ = plan(["strategy=fedavg", "partition.alpha=0.5,0.1"], baseline=baseline)
    assert rows(made) == [("fedavg", "partition.alpha=0.5", False), ("fedavg", "partition.alpha=0.1", True)]


@pytest.mark.parametrize(
    ("vary", "baseline", "arm"),
    [
        (["partition.alpha=0.5,0.1", "client.lr=0.03,0.1"], "client.lr=0.1", "client.lr=0.1"),
        (["partition.alpha=0.5,0.1", "client.lr=0.03,0.1"], "lr=0.1", "client.lr=0.1"),
        (["reset=none,snr", "local=l2,none"], "local=none", "local=none"),
    ],
)
def test_a_baselines_key_decides_between_keys_that_share_its_value(vary, baseline, arm):
    assert {row.arm for row in plan(vary, baseline=baseline)[0].rows if row.baseline} == {arm}


@pytest.mark.parametrize("vary", ["strategy.min_replies=1,2", "strategy.timeout=5,60"])
def test_cells_that_treat_faults_differently_are_distinct(vary):
    assert len(plan([vary], seeds=1)[1]) == 2


def test_tune_replaces_an_arms_own_grid_and_set_is_told_that_it_does_not():
    made, _ = plan(tune=["strategy.mask_ratio=0.4,0.6,0.8"], arms=ARMS)
    assert [candidate.values["strategy.mask_ratio"] for candidate in made.rows[2].candidates] == [0.4, 0.6, 0.8]
    made, _ = plan(arms=ARMS, overridden={"strategy.mask_ratio"})
    assert made.notes == ["Masked is tuned on strategy.mask_ratio, whatever --set says."]


def test_cells_that_differ_only_in_unused_settings_are_one():
    made, cells = plan(["strategy=fedavg,fedpfn", "strategy.mask_ratio=0.1,0.2,0.3"])
    assert (len(made.rows), len(cells)) == (6, (1 + 3) * 2)
    made, _ = plan(["strategy=fedavg"], ["strategy.mask_ratio=0.1,0.2"])
    assert [(candidate.values, candidate.tuning) for candidate in made.rows[0].candidates] == [({}, [])]


def test_arms_that_differ_in_an_ignored_key_are_said_to_be_the_same():
    made, cells = plan(["strategy.mask_ratio=0.2,0.8", "strategy=fedavg,fedpfn"], baseline="0.2", seeds=1)
    assert len(cells) == 3
    assert made.notes == [
        "strategy.mask_ratio=0.2 and strategy.mask_ratio=0.8 are the same at fedavg: "
        "they differ in no setting that is used, so they share their runs.",
    ]


@pytest.mark.parametrize(
    "vary",
    [
        ["model=mlp,cnn", "model.depth=4"],
        ["strategy=fedavg,fedpfn", "strategy.mask_ratio=0.1,0.2"],
        ["strategy.aggregator=mean,fedadam", "strategy.server_lr=0.1"],
    ],
)
def test_a_key_that_one_arm_uses_gets_no_note(vary):
    assert plan(vary)[0].notes == []


def test_vary_crosses_the_arms_unless_they_set_its_key():
    assert len(plan(["partition.alpha=0.5,0.1"], arms=ARMS)[0].rows) == 6
    made, _ = plan(["strategy=fedavg,fedpnu"], arms=ARMS)
    assert [row.arm for row in made.rows] == ["fedavg", "fedpnu"]
    assert "arms are not used" in made.notes[0]


def test_tuning_uses_other_seeds_and_a_validation_split_and_spares_an_arms_own_value():
    made, cells = plan(tune=["client.lr=0.1,0.2"], arms=ARMS, tune_seeds=2)
    assert [len(row.candidates) for row in made.rows] == [2, 1, 4]
    candidate = made.rows[0].candidates[1]
    settings = [
        (cells[name].seed, cells[name].data.validation, cells[name].client.lr)
        for name in candidate.tuning + candidate.reported
    ]
    assert settings == [(1000, 0.1, 0.2), (1001, 0.1, 0.2), (0, 0, 0.2), (1, 0, 0.2)]
    assert made.notes == ["Slow sets client.lr itself, so it is not tuned on that key."]


@pytest.mark.parametrize(("clock", "spread"), [({}, 1.0), ({"clock.spread": 2}, 2.0)])
def test_an_arm_gets_the_clock_of_those_beside_it_and_is_tuned_without_it(clock, spread):
    arms = [{"label": "Sync"}, {"label": "Buffered", "set": {"protocol": "fedbuff"} | clock}]
    made, cells = plan(tune=["client.lr"], arms=arms)
    sync, buffered = (row.candidates[0] for row in made.rows)
    assert (cells[sync.reported[0]].clock.spread, cells[sync.tuning[0]].clock.is_set) == (spread, False)
    assert cells[buffered.tuning[0]].clock.spread == clock.get("clock.spread")


MANY = ",".join(map(str, range(1, 1_000)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vary": ["client.lr"]}, "expects KEY=A,B"),
        ({"vary": ["client.lr="]}, "no values"),
        ({"vary": ["client.lr=0.1,-1"]}, "client.lr = -1"),
        ({"vary": ["client.rl=1"]}, "unknown key"),
        ({"vary": ["seed=1,2"]}, "use --seeds"),
        ({"vary": ["rounds=1", "rounds=2"]}, "twice"),
        ({"vary": ["rounds=1"], "tune": ["rounds=2"]}, "both --vary and --tune"),
        ({"vary": [f"rounds={MANY}", f"client.epochs={MANY}"]}, "the limit is 10,000"),
        ({"tune": [f"rounds={MANY}", f"client.epochs={MANY}"]}, "the limit is 10,000"),
        ({"arms": ARMS, "baseline": "other"}, "names no arm; choose from 'Plain'"),
        ({"vary": ["partition.alpha=0.5,0.1", "client.lr=0.03,0.1"], "baseline": "0.1"}, "names several arms"),
        ({"vary": ["partition.alpha=0.5,0.1"], "baseline": "client.lr=0.1"}, "names no arm"),
        ({"arms": ARMS, "tune": ["strategy=fedavg,fedpnu"]}, "every arm sets"),
        ({"arms": [ARMS[0], ARMS[0]]}, "two arms have the label"),
        ({"arms": [{"label": "Bad", "set": {"rounds": 0}}]}, "Bad: rounds = 0"),
        ({"seeds": 0}, "--seeds must be"),
        ({"tune_rounds": 5}, "no arm is tuned"),
        ({"arms": ARMS, "tune_rounds": 0}, "between 1 and the run's 50 rounds, not 0"),
        ({"arms": ARMS, "tune_rounds": 51}, "between 1 and the run's 50 rounds, not 51"),
        ({"tune": ["rounds=10,20"], "tune_rounds": 5}, "rounds cannot be tuned"),
        ({"tune": ["client.warmup_rounds=0,5"], "tune_rounds": 5}, "within client.warmup_rounds"),
        (
            {"arms": ARMS, "vary": ["privacy.epsilon=1,8", "privacy.public_data=true"], "tune_rounds": 5},
            "under less noise",
        ),
        ({"vary": ["client.lr=0.1,0.2"], "overridden": {"client.lr"}}, "--set client.lr would change nothing"),
        ({"tune": ["client.lr=0.1,0.2"], "overridden": {"client.lr"}}, "--set client.lr would change nothing"),
        ({"vary": ["privacy.epsilon=1,8"]}, "set privacy.public_data = true"),
        ({"vary": ["model.depth=2,8"]}, "model.depth does nothing"),
        ({"tune": ["client.lr="]}, "no values"),
        ({"tune": ["client.lr,client.momentum"]}, "one key at a time"),
        ({"tune": ["client.clip"]}, "client.clip is unset. Give values"),
        ({"tune": ["client.optimizer"]}, "starts at a positive number, and client.optimizer is sgd"),
        ({"tune": ["client.warmup_rounds"]}, "starts at a positive number"),
        ({"tune": ["barrier.points"]}, "only what is measured"),
        ({"tune": ["strategy.mask_ratio"]}, "no arm's training uses it"),
        ({"tune": ["client.lr"], "tune_steps": 0}, "--tune-steps is 0"),
        ({"tune": ["client.lr"], "tune_steps": 31}, "between 0 and 30"),
        ({"tune_steps": 2}, "no arm is tuned"),
        ({"vary": ["eval.by=accuracy,f1"]}, r"eval.by differs between runs \(accuracy and f1"),
        ({"vary": ["eval.positive=a,b", "eval.by=f1"]}, "eval.positive differs"),
        ({"vary": ["eval.by=auroc"], "target": 85}, "as in 0.55"),
        ({"vary": ["eval.for_tuning=true"]}, "no test score"),
        ({"target": 55}, "as in 0.55"),
        ({"vary": ["stream.name=permuted"], "target": 0.5}, "does nothing on a stream"),
    ],
)
def test_bad_requests_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        plan(**options)
