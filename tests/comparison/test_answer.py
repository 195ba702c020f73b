import html

import pytest

from fedalign.comparison.answer import answer
from fedalign.comparison.page import build_page
from fedalign.comparison.paper import paper_tables
from fedalign.comparison.tables import make_tables
from tests.comparison.conftest import NOISE, TINY, flat
from tests.report.folders import HOSTILE, Parsed

NAMES = {"Base": "fedavg", "Near": "fedpfn", HOSTILE: "fedpnu", "Low": "fedprox", "Pooled": "centralised"}
ARMS = TINY | {"arm": [{"label": label, "set": {"strategy.name": name}} for label, name in NAMES.items()]}


def gains(config):
    gain = {"fedavg": 0, "fedpfn": 0.011, "fedpnu": 0.1, "fedprox": -0.001, "centralised": 0.3}[config.strategy.name]
    return flat(0.5 + gain + NOISE[config.seed] * bool(gain))


def test_a_page_opens_with_the_answer(scripted, undrawn):
    comparison = scripted(gains, ARMS)
    text, untuned = answer(comparison)
    assert text == (
        f"{HOSTILE} has the highest accuracy of the federated arms, 60.0%. "
        f"Clearly better than Base: {HOSTILE} (+10.0 [+8.2, +11.8]), Pooled (+30.0 [+28.2, +31.8]). "
        "No clear difference from Base: Near (+1.1 [-0.7, +2.9]), Low (-0.1 [-1.9, +1.7])."
    )
    assert untuned.startswith("No arm was tuned")
    page = build_page(comparison)[0].html()
    parsed = Parsed(page)
    assert parsed.text.index(text) < parsed.text.index("Verdict") and "script" not in parsed.tags
    frame = comparison._repr_html_()
    assert Parsed(frame).tags == {"iframe"} and page in html.unescape(frame)
    [paper] = paper_tables(comparison)
    assert paper.bold == {(2, 1)} and "Pooled trains on the pooled data" in paper.caption and untuned in paper.caption


@pytest.mark.parametrize(
    ("slope", "lead", "warns"), [(0.02, 0.1, True), (0.004, 0.05, False), (0.01, 0.3, False), (0.02, 0.0, False)]
)
def test_a_verdict_over_an_arm_that_is_still_rising_is_warned_of(scripted, slope, lead, warns):
    def script(config):
        scores = [0.3 + slope * number for number in range(1, 9)]
        return [{"accuracy": one + (lead + NOISE[config.seed]) * (config.strategy.name == "fedpfn")} for one in scores]

    comparison = scripted(script, TINY | {"rounds": 8}, vary={"strategy.name": ["fedavg", "fedpfn"]})
    expected = "fedavg is still improving, from 41.0% to 45.0% between the last two quarters of its rounds, so the "
    assert comparison.warnings() == [expected + "lead of fedpfn may be one of speed; run more rounds."] * warns


def test_the_answer_names_arms_that_diverged_and_crowns_no_arm_in_a_tie(scripted):
    def script(config):
        name = config.strategy.name
        return (
            None
            if name == "fedavg" or (name, config.seed) == ("fedprox", 1)
            else flat(0.9 if name == "fedprox" else 0.5)
        )

    comparison = scripted(script, vary={"strategy.name": ["fedavg", "fedpfn", "fedpnu", "fedprox"]}, seeds=2)
    assert answer(comparison)[:1] == [
        "FedPFN and FedPNU share the highest accuracy, 50.0%. "
        "Not ranked: FedAvg, the baseline (diverged); FedProx (1 of 2 diverged)."
    ]


@pytest.mark.parametrize(("tuned", "note"), [(["A", "B"], None), (["B"], "Not tuned: A.")])
def test_arms_that_were_not_tuned_are_named_in_the_answer_and_the_captions(scripted, tuned, note):
    arms = [
        {"label": label, "set": {"strategy.name": name}, "tune": {"client.lr": [0.01, 0.1]} if label in tuned else {}}
        for label, name in (("A", "fedavg"), ("B", "fedpfn"))
    ]
    comparison = scripted(lambda config: flat(0.5, validation_accuracy=0.5), TINY | {"arm": arms}, seeds=1)
    for text in (answer(comparison)[-1], paper_tables(comparison)[0].caption, make_tables(comparison)[0].caption):
        assert note in text if note else "ot tuned" not in text and "No arm" not in text
