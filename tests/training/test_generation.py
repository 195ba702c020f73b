"""Prompts and answers, against transformers' own losses and answers on tiny models."""

import csv
import json
import re
import runpy
import shlex
import shutil
import sys

import peft
import pytest
import tokenizers
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import fedalign
from fedalign import fusion
from fedalign.cli import main
from fedalign.config.data import DataSettings
from fedalign.data import load_data
from fedalign.data.text.answers import batch_of, pairs_of
from fedalign.data.text.tokens import Tokens
from fedalign.errors import InputError
from fedalign.neurons import permute, trace
from fedalign.neurons.permuting import random_permutations
from fedalign.runs.experiment import Experiment
from fedalign.simulation.result import load_run
from tests import toys
from tests.tables import write_csv

SPECIAL = ["<pad>", "</s>", "<unk>", "<s>", "<turn>", "<end>"]
PAD, EOS, _, BOS, _, END = range(6)
TEMPLATE = (
    "<s>{% for turn in messages %}<turn>{{ turn.role[0] }}\n{{ turn.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>a\n{% endif %}"
)
TRAIN = [("ab" * (1 + at % 4) + "cde"[at % 3], "cde"[at % 3] * (1 + at % 3)) for at in range(12)]
# Unequal answers tell a mean over tokens from a mean over rows or batches.
TEST = [("abc", "c"), ("ababababababababababd", "dd d dd dddd"), ("e", "eee"), ("abd", "d"), ("ba\nb", "a\nb")]
IDS = {"vocab_size": 16, "eos_token_id": EOS, "pad_token_id": PAD}


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"max_position_embeddings": 128, "initializer_range": 0.3, "bos_token_id": BOS}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **IDS))


def save_tokeniser(folder, template=TEMPLATE, single="<s> $A"):
    """A tokeniser of letters, in which two line breaks are one token."""
    words = [*SPECIAL, *"abcdefu \n", "\n\n"]
    model = tokenizers.models.BPE({word: at for at, word in enumerate(words)}, [("\n", "\n")], unk_token="<unk>")
    made = tokenizers.Tokenizer(model)
    made.decoder = tokenizers.decoders.Fuse()
    made.post_processor = tokenizers.processors.TemplateProcessing(single, None, [("<s>", BOS), ("</s>", EOS)])
    made.add_special_tokens(SPECIAL)
    names = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>", "bos_token": "<s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=made, chat_template=template, **names).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with the table, and a model for each `data.prompt_format`."""
    folder = tmp_path_factory.mktemp("generation")
    for name, rows in (("train", TRAIN), ("test", TEST)):
        prompts, answers = zip(*rows, strict=True)
        write_csv(folder / f"{name}.csv", {"ask": prompts, "say": answers, "topic": [one[-1] for one in prompts]})
    t5 = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": PAD}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for name in ("chat", "plain"):
            llama().save_pretrained(folder / name)
            save_tokeniser(folder / name, TEMPLATE if name == "chat" else None)
        transformers.T5ForConditionalGeneration(transformers.T5Config(**t5, **IDS)).save_pretrained(
            folder / "encoder-decoder"
        )
    save_tokeniser(folder / "encoder-decoder", None, "$A </s>")
    return folder


def data_keys(home, **changes):
    keys = {"name": "table", "task": "generation", "root": str(home), "text_column": "ask", "label_column": "say"}
    return keys | {"answer_tokens": 14} | changes


def config(home, kind, *changes):
    keys = {f"data.{key}": value for key, value in data_keys(home).items()}
    keys |= {"model.name": "huggingface", "model.pretrained": str(home / kind), "model.width": None, "rounds": 2}
    keys |= {"partition.name": "iid", "partition.clients": 2, "partition.alpha": 0.5, "client.batch_size": 4}
    keys |= {"client.optimizer": "adam", "client.lr": 0.02}
    return toys.config(keys, *changes)


def run(home, out, kind, *changes, resume=False):
    return fedalign.run(config(home, kind, *changes), out=out, resume=resume)


def model_and_batch(home, kind):
    experiment = Experiment(config(home, kind))
    return experiment.seeded_model().eval(), next(experiment.data.batches("test", len(TEST)))


def command(*words):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, words)))
    assert stop.value.code == 0


def loaded(folder, kind):
    auto = transformers.AutoModelForSeq2SeqLM if kind == "encoder-decoder" else transformers.AutoModelForCausalLM
    if (folder / "adapter_config.json").is_file():
        auto = peft.AutoPeftModelForSeq2SeqLM if kind == "encoder-decoder" else peft.AutoPeftModelForCausalLM
    return auto.from_pretrained(folder).eval(), transformers.AutoTokenizer.from_pretrained(folder)


def prompt_ids(tokeniser, prompt):
    if not tokeniser.chat_template:
        return tokeniser(prompt, return_tensors="pt").input_ids
    turns = [{"role": "user", "content": prompt}]
    return tokeniser.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt").input_ids


@torch.no_grad()
def own_loss(model, tokeniser, kind, rows):
    """transformers' loss for each row alone, so with no padding, as a mean over all the answers' tokens."""
    total = count = 0
    for prompt, answer in rows:
        letters = tokeniser(answer, add_special_tokens=False).input_ids
        ids, labels = prompt_ids(tokeniser, prompt), torch.tensor([[*letters, END if kind == "chat" else EOS]])
        if kind != "encoder-decoder":
            ids, labels = torch.cat([ids, labels], 1), torch.cat([torch.full_like(ids, -100), labels], 1)
        total += model(input_ids=ids, labels=labels).loss.item() * (len(letters) + 1)
        count += len(letters) + 1
    return total / count


def own_answers(model, tokeniser, prompts):
    answers = []
    for ids in (prompt_ids(tokeniser, prompt) for prompt in prompts):
        made = model.generate(input_ids=ids, max_new_tokens=14, eos_token_id=[EOS, END][: 1 + is_chat(tokeniser)])[0]
        answers.append(tokeniser.decode(made[0 if model.config.is_encoder_decoder else ids.shape[1] :], True))
    return answers


def is_chat(tokeniser):
    return tokeniser.chat_template == TEMPLATE


@pytest.mark.parametrize(("kind", "rank"), [("chat", 2), ("plain", None), ("encoder-decoder", 2)])
def test_the_loss_and_the_answers_are_those_of_transformers_for_the_export(home, tmp_path, kind, rank):
    barrier = {"barrier.every": 2, "barrier.pairs": 1, "barrier.examples": 5}
    barrier |= {"diagnostics.every": 2, "diagnostics.ranks": ["feature"]}
    keys = {"model.lora_rank": rank, "strategy.name": "fedpfn", "eval.metrics": ["torchmetrics.text:CharErrorRate"]}
    # A random T5 answers nothing until it has trained a while.
    result = run(home, tmp_path / "run", kind, barrier, keys, {"client.epochs": 10 if kind == "encoder-decoder" else 1})
    command("export", result.path, "--out", tmp_path / "export")
    model, tokeniser = loaded(tmp_path / "export", kind)
    assert result.metrics[-1]["loss"] == pytest.approx(own_loss(model, tokeniser, kind, TEST), rel=1e-5)
    assert result.metrics[-1]["loss"] != result.metrics[0]["loss"] and result.metrics[-1]["barrier"]

    prompts, references = zip(*TEST, strict=True)
    expected = own_answers(model, tokeniser, prompts)
    command("predict", result.path, home / "test.csv", "--out", tmp_path / "answers.csv")
    with (tmp_path / "answers.csv").open(newline="") as file:
        assert [row["prediction"] for row in csv.DictReader(file)] == expected and any(expected)
    from torchmetrics.functional.text import char_error_rate

    [logged] = (value for name, value in result.metrics[-1].items() if name.lower().startswith("char"))
    assert logged == pytest.approx(char_error_rate(expected, list(references)).item())


def test_the_training_loss_is_that_of_transformers(home, tmp_path):
    result = run(home, tmp_path, "chat", {"rounds": 1, "partition.clients": 1, "client.lr": 1e-12})
    assert result.metrics[0]["train_loss"] == pytest.approx(own_loss(*loaded(home / "chat", "chat"), "chat", TRAIN))


def texts_of(folder, rows, tokeniser, **changes):
    """The prompts and answers that a table of `rows` becomes, spelled with their special tokens."""
    header = ["ask", "more", "say"] if len(rows[0]) == 3 else ["ask", "say"]
    write_csv(folder / "train.csv", dict(zip(header, zip(*rows, strict=True), strict=True)))
    shutil.copy(folder / "train.csv", folder / "test.csv")
    data = load_data(DataSettings(**data_keys(folder, tokenizer=str(tokeniser), text_column=header[:-1], **changes)))
    [batch], spell = data.batches("test", len(rows)), transformers.AutoTokenizer.from_pretrained(tokeniser).decode
    return {(spell(prompt.tolist()), spell(answer.tolist())) for prompt, answer in pairs_of(*batch)}


def test_the_targets_are_the_answer_and_the_end_of_its_turn(home, tmp_path):
    # The second answer's line break would join the template's in one token.
    assert texts_of(tmp_path, [("ab", "", "c"), ("a", "b", "\nd")], home / "chat") == {
        ("<s><turn>u\nab<end>\n<turn>a\n", "c<end>"),
        ("<s><turn>u\na\n\nb<end>\n<turn>a\n", "\nd<end>"),
    }
    assert texts_of(tmp_path, [("ab", "c")], home / "chat", prompt_format="plain") == {("<s>ab\n", "c</s>")}


def test_a_template_with_no_end_of_turn_gets_the_end_token_and_any_date_is_fixed(tmp_path):
    template = "{{ 'a' if strftime_now('%Y') == '2025' }}{% for turn in messages %}{{ turn.content }} {% endfor %}"
    assert texts_of(tmp_path, [("b", "c")], save_tokeniser(tmp_path / "own", template)) == {("ab ", "c </s>")}


@pytest.mark.parametrize(
    ("kind", "context", "expected"),
    [
        ("chat", 12, ("<s><turn>u\nabc<end>\n<turn>a\n", "dddd<end>")),
        ("plain", 4, ("<s>ab\n", "dddd</s>")),
        ("encoder-decoder", 4, ("abc</s>", "dddd</s>")),
    ],
)
def test_a_long_prompt_keeps_its_template_and_its_whole_answer(home, tmp_path, kind, context, expected):
    with pytest.warns(UserWarning, match=f"2 of 2 prompts were cut to {context} tokens"):
        assert texts_of(tmp_path, [("abcdef", "dddd")], home / kind, context=context, prompt_format=kind) == {expected}


@pytest.mark.parametrize(
    ("row", "template", "changes", "message"),
    [
        (("a", "d" * 14), TEMPLATE, {}, r"train.csv, row 3: the answer has 15 tokens.*never cut: raise that to 15"),
        (("a", "d<end>d"), TEMPLATE, {}, "row 3: the answer holds <end>"),
        (("a", " "), TEMPLATE, {}, "row 3: 'say' is missing"),
        (("", "d"), TEMPLATE, {}, "row 3: 'ask' is missing"),
        (("a", "d"), TEMPLATE, {"context": 9}, "leaves no room for a prompt"),
        (("a", "d"), None, {"prompt_format": "chat"}, "has no chat template"),
        (("a", "d"), TEMPLATE.replace("a\n{% endif", "a\nf{% endif"), {}, "in one way before an answer"),
        (("a", "d"), "{{ raise_exception('no system turn') }}", {}, "template fails: no system turn"),
    ],
)
def test_what_would_lose_or_spoil_an_answer_is_refused(tmp_path, row, template, changes, message):
    with pytest.raises(InputError, match=message):
        texts_of(tmp_path, [("a", "b"), row], save_tokeniser(tmp_path / "own", template), **changes)


@pytest.mark.parametrize(
    ("answer", "note"), [("{b}", "tokeniser has no token for part"), (" b", "answer begins with a")]
)
def test_an_answer_that_may_not_be_as_it_was_meant_is_noted(home, tmp_path, answer, note):
    with pytest.warns(UserWarning, match=f"row 3: the {note}"):
        texts_of(tmp_path, [("a", "b"), ("a", answer)], home / "plain")


@pytest.mark.filterwarnings("ignore:.*no token for part")
def test_a_metric_of_text_gets_the_answers_as_they_were_written(home, tmp_path):
    # The tokeniser spells the first two answers alike, as "b".
    answers = ["{b}", "[b]", "c"]
    for split in ("train", "test"):
        write_csv(tmp_path / f"{split}.csv", {"ask": ["a", "b", "c"], "say": answers})
    keys = {"data.root": str(tmp_path), "rounds": 1, "eval.metrics": ["torchmetrics.text:CharErrorRate"]}
    result = run(home, tmp_path / "run", "plain", keys)
    from torchmetrics.functional.text import char_error_rate

    [logged] = (value for name, value in result.metrics[-1].items() if name.lower().startswith("char"))
    assert logged == pytest.approx(char_error_rate(result.predict(["a", "b", "c"]), answers).item())


def test_an_accent_is_one_token_however_it_was_typed(home, tmp_path):
    assert texts_of(tmp_path, [("e\u0301", "e\u0301")], home / "plain") == {("<s><unk>\n", "<unk></s>")}


_IDS = st.lists(st.integers(0, 9), min_size=1, max_size=19)


@settings(derandomize=True, max_examples=15)
@given(st.lists(st.tuples(_IDS, _IDS), min_size=1, max_size=4), st.sampled_from(["plain", "encoder-decoder"]))
def test_a_batch_holds_its_pairs_and_little_padding(pairs, kind):
    tokens = Tokens(10, has_targets=True, longest=19, longest_answer=19, prompt_format=kind)
    inputs, labels = batch_of(pairs, tokens, torch.device("cpu"))
    assert [(prompt.tolist(), answer.tolist()) for prompt, answer in pairs_of(inputs, labels)] == pairs
    assert (labels[:, -8:] >= 0).any()


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("chat", {"partition.name": "dirichlet"}, "dirichlet"),
        ("chat", {"stream.name": "permuted"}, "permuted"),
        ("chat", {"data.context": 120}, "need 134 positions, and the model has 128"),
        ("chat", {"data.prompt_format": "encoder-decoder"}, "is no encoder-decoder"),
        ("encoder-decoder", {"data.prompt_format": "plain"}, 'needs "encoder-decoder"'),
        ("chat", {"model.name": "gpt", "model.pretrained": None}, r"needs data\.tokenizer"),
    ],
)
def test_what_cannot_apply_is_refused_by_name(home, tmp_path, kind, changes, message):
    with pytest.raises(InputError, match=message):
        run(home, tmp_path / "run", kind, changes)


@pytest.mark.parametrize("kind", ["chat", "encoder-decoder"])
def test_matching_undoes_a_permutation(home, tmp_path, kind):
    model, (inputs, labels) = model_and_batch(home, kind)
    neurons, state = trace(model, inputs), model.state_dict()
    shuffled = permute(state, neurons, random_permutations(neurons, torch.Generator().manual_seed(0)))
    aligned = fusion.align(model, state, shuffled, batches=[(inputs, labels)], progress=False).state
    assert any(not state[name].equal(shuffled[name]) for name in state if "mlp" in name or "Dense" in name)
    torch.testing.assert_close(aligned, dict(state), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "layer"),
    [("chat", "model.layers.0.mlp.up_proj"), ("encoder-decoder", "decoder.block.0.layer.2.DenseReluDense.wi")],
)
def test_regmean_s_moments_leave_padding_out(home, kind, layer):
    (model, batch), rows = model_and_batch(home, kind), []
    found = fusion.input_moments(model, [batch])[f"{layer}.weight"][0]
    model.get_submodule(layer).register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].flatten(0, 1)))
    model(batch[0])
    # A causal model reads a token at every position up to that of its last target.
    is_read = (batch[1] >= 0).flip(1).cumsum(1).flip(1) > 0
    real = rows[0][is_read.flatten()].detach()
    assert not is_read.all()
    torch.testing.assert_close(found, real.T @ real / len(real))


def test_a_private_run_hides_its_texts_lengths_and_refuses_a_start_from_its_own_rows(home, tmp_path):
    keys = {"privacy.noise_multiplier": 1.0, "model.lora_rank": 2, "strategy.name": "fedpfn", "rounds": 1}
    described = json.loads((run(home, tmp_path / "a", "chat", keys).path / "model.json").read_text())
    assert described["input_shape"] == [128] and described["tokens"]["longest"] == 128 - 14
    # Another table of another width holds some of the same rows.
    prompts, answers = zip(*TRAIN, TEST[1], strict=True)
    for split in ("train", "test"):
        write_csv(tmp_path / f"{split}.csv", {"ask": [*prompts, "f" * 40], "say": [*answers, "f"]})
    with pytest.raises(InputError, match="was trained on this same data"):
        run(home, tmp_path / "b", "chat", keys, {"data.root": str(tmp_path), "model.init": str(tmp_path / "a")})


def test_captured_lanes_train_the_same_model(home, tmp_path, card):
    # The simulated card has no meta device, which `from_pretrained` needs to fill in the rotary frequencies.
    keys = {"model.name": f"{__name__}:llama", "model.pretrained": None, "data.tokenizer": str(home / "chat")}
    keys |= {"data.context": 40, "data.test_size": 1, "eval.metrics": ["chrf"], "engine.device": "cuda"}
    keys |= {"rounds": 1, "client.steps": 3, "client.batch_size": 6}
    captured = run(home, tmp_path / "lanes", "chat", keys, {"engine.lanes": 2})
    assert "eager_because" not in captured.summary["hardware"] and (card is None or card.replays)
    toys.assert_same(
        captured, run(home, tmp_path / "plain", "chat", keys, {"engine.lanes": 1, "engine.capture": False})
    )


def test_a_run_resumes_exactly_on_other_workers_and_lanes(home, tmp_path):
    keys = {
        "partition.name": "natural",
        "partition.clients": 20,
        "partition.column": "topic",
        "strategy.name": "fedpnu",
    }
    whole = run(home, tmp_path / "whole", "encoder-decoder", keys)
    run(home, tmp_path / "parts", "encoder-decoder", keys, {"rounds": 1, "engine.workers": 2})
    resumed = run(home, tmp_path / "parts", "encoder-decoder", keys, {"engine.lanes": 2}, resume=True)
    assert whole.model_path.read_bytes() == resumed.model_path.read_bytes()


def test_the_built_in_gpt_learns_to_answer_and_to_stop(home, tmp_path):
    keys = {"model.name": "gpt", "model.pretrained": None, "model.width": 16, "model.depth": 1, "rounds": 1}
    keys |= {"data.tokenizer": str(home / "plain"), "data.context": 16, "partition.clients": 1, "client.epochs": 80}
    result = run(home, tmp_path, "plain", keys, {"client.batch_size": 12})
    prompts, answers = map(list, zip(*TRAIN, strict=True))
    assert result.predict(prompts) == answers


def test_the_example_in_the_manual(home, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("gsm8k.toml", "check_loss.py"):
        shutil.copy(toys.ROOT / "examples/instructions" / name, name)
    (folder := tmp_path / "grade-school-math/grade_school_math/data").mkdir(parents=True)
    rows = "".join(json.dumps({"question": prompt, "answer": answer}) + "\n" for prompt, answer in (TRAIN + TEST) * 2)
    for file in (folder / "train.jsonl", folder / "test.jsonl", tmp_path / "questions.jsonl"):
        file.write_text(rows)
    page = (toys.ROOT / "docs/text.md").read_text(encoding="utf-8")
    train, *others, check = map(shlex.split, re.findall(r"^(?:fedalign|python) .*gsm8k.*", page, re.MULTILINE))
    tiny = [f"model.pretrained={home / 'chat'}", "data.answer_tokens=14", "engine.workers=0"]
    command(*train[1:], *(word for setting in tiny for word in ("--set", setting)))
    for words in others:
        command(*words[1:])
    monkeypatch.setattr(sys, "argv", check[1:])
    runpy.run_path(check[1], run_name="__main__")
    theirs, ours = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[-2:])
    assert ours == pytest.approx(theirs, abs=1e-5)
    assert "barrier" in (load_run("runs/gsm8k").path / "report.html").read_text(encoding="utf-8")
