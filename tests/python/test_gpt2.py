"""The GPT-2 programs of examples/gpt2, against PyTorch's model."""

import itertools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tenfuse as tn
from processes import ROOT
from reference import as_torch

sys.path += [str(ROOT / "examples" / "gpt2"), str(ROOT / "bench")]
import main as program
import torch_gpt2
from decoding import Sampling, generate
from finetuning import fine_tune
from gpt2 import GPT2, Config
from sources import batches

TINY = Config(vocab_size=101, n_positions=64, n_embd=32, n_layer=2, n_head=2)
PROMPT = [3, 100, 7, 7, 52]
TEXT = [(7 * i * i + i // 5) % 101 for i in range(200)]
PUBLISHED = ["distilbert/distilgpt2", "openai-community/gpt2"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny random model, with the prefix and the extra keys that checkpoints may have."""
    path = tmp_path_factory.mktemp("tiny")
    TINY.write(path / "config.json")
    weights = tiny_weights() | {"h.0.attn.bias": torch.ones(1, 1, 64, 64).tril()}
    tn.save(
        path / "model.safetensors",
        {f"transformer.{key}": tn.from_dlpack(value) for key, value in weights.items()},
    )
    return path


def tiny_weights():
    torch.manual_seed(1)
    return torch_gpt2.random_weights(TINY, scale=0.3)


@pytest.fixture
def peer():
    return torch_gpt2.PlainGPT2(TINY, tiny_weights(), dtype=torch.float64)


def greedy(peer, prompt):
    return peer.greedy(torch.tensor([prompt]), 50)[0].tolist()


def tokens_of(model, prompt, *arguments, **options):
    return [row[0] for row in generate(model, [prompt], 50, *arguments, **options)]


def peer_losses(peer, text, batch, length, lr):
    tn.manual_seed(0)
    optimizer = torch.optim.AdamW(peer.parameters(), lr=lr)
    rows = itertools.islice(batches(text, batch, length), 10)
    return [torch_gpt2.training_step(peer, optimizer, torch.tensor(each)).item() for each in rows]


def assert_logits(found, peer, prompt, tolerance=1e-3):
    with torch.no_grad():
        expected = peer.logits(torch.tensor([prompt]))[0].double()
    torch.testing.assert_close(as_torch(found).double(), expected, rtol=0, atol=tolerance)


def logits_of(model, prompt):
    with tn.no_grad():
        return model(tn.asarray([prompt], device=model.device))[0]


def run_cpp(*arguments, status=0):
    build = Path(os.environ.get("TENFUSE_BUILD_DIR", Path(tn._core.__file__).parents[2]))
    if not (build / "bin" / "example_gpt2").exists():
        pytest.skip("needs the C++ build with its examples: set TENFUSE_BUILD_DIR")
    command = [build / "bin" / "example_gpt2", *arguments]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


def cpp_tokens(folder, prompt, *options):
    return list(map(int, run_cpp("generate", folder, *options, "--tokens", *prompt).split()))


def losses_in(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def test_logits_and_greedy_tokens_are_pytorchs(folder, peer, device):
    model = GPT2.load(folder, device=device)
    assert_logits(logits_of(model, TEXT[:64]), peer, TEXT[:64], 1e-4)
    expected = greedy(peer, PROMPT)
    assert len(set(expected)) > 4
    assert tokens_of(model, PROMPT, captured=False) == expected
    assert tokens_of(model, PROMPT, captured=True) == expected


def test_a_batch_generates_each_prompts_own_tokens(folder, peer):
    prompts = [PROMPT, TEXT[:5]]
    found = list(generate(GPT2.load(folder), prompts, 20, captured=True))
    assert found == peer.greedy(torch.tensor(prompts), 20).T.tolist()


def test_fine_tuning_follows_pytorch_and_saves(folder, peer, device, tmp_path):
    model = GPT2.load(folder, dropout=0, device=device)
    losses = list(fine_tune(model, TEXT, 10, 2, 16, 1e-2))
    assert losses == pytest.approx(peer_losses(peer, TEXT, 2, 16, 1e-2), abs=1e-3)
    model.save(tmp_path)
    assert_logits(logits_of(GPT2.load(tmp_path), PROMPT), peer, PROMPT)


def test_bfloat16_follows_with_float32_master_weights(folder, peer):
    model = GPT2.load(folder, dropout=0, dtype="bfloat16", master_weights=True)
    losses = list(fine_tune(model, TEXT, 10, 2, 16, 1e-3))
    assert losses == pytest.approx(peer_losses(peer, TEXT, 2, 16, 1e-3), rel=2e-2)
    assert {each.dtype for each in model.parameters()} == {tn.float32}


@pytest.mark.parametrize("top_k", [0, 3])
def test_sampling_draws_from_the_softmax(top_k, device):
    logits = torch.tensor([0.0, 2.0, -1.0, 1.0, 3.0])
    rows = tn.broadcast_to(tn.from_dlpack(logits).to(device), (4000, 5))
    drawn = as_torch(Sampling(2.0, top_k).choose(rows, tn.Generator(0)))
    expected = logits.where(logits >= (1 if top_k else -1), -torch.inf).div(2).softmax(0)
    torch.testing.assert_close(drawn[:, 0].bincount() / 4000, expected, rtol=0.2, atol=0)


def test_a_captured_step_samples_as_an_eager_one(folder, device):
    model, sampling = GPT2.load(folder, device=device), Sampling(1.5, 20, seed=4)
    tokens = tokens_of(model, PROMPT, sampling, captured=False)
    assert tokens == tokens_of(model, PROMPT, sampling, captured=True)
    assert len(set(tokens)) > 15


def test_the_cpp_program_matches_pytorch(folder, peer, device, tmp_path):
    on = ["--device", device]
    run_cpp("logits", folder, *on, "--output", tmp_path / "a.safetensors", "--tokens", *PROMPT)
    assert_logits(tn.load(tmp_path / "a.safetensors")["logits"], peer, PROMPT, 1e-4)
    assert cpp_tokens(folder, PROMPT, *on, "--capture") == greedy(peer, PROMPT)
    (tmp_path / "ids").write_text(" ".join(map(str, TEXT)))
    options = ["--steps", 10, "--batch", 2, "--length", 16, "--lr", 1e-2, "--dropout", 0]
    output = run_cpp("finetune", folder, tmp_path / "ids", *on, "--output", tmp_path, *options)
    assert losses_in(output) == pytest.approx(peer_losses(peer, TEXT, 2, 16, 1e-2), abs=1e-3)
    assert_logits(logits_of(GPT2.load(tmp_path), PROMPT), peer, PROMPT)


def test_both_programs_sample_and_drop_alike(folder, tmp_path):
    sampled = cpp_tokens(folder, PROMPT, "--temperature", 1.5, "--top-k", 20, "--seed", 4)
    assert sampled == tokens_of(GPT2.load(folder), PROMPT, Sampling(1.5, 20, seed=4))
    (tmp_path / "ids").write_text(" ".join(map(str, TEXT)))
    options = ["--output", tmp_path, "--steps", 3, "--length", 16]
    losses = losses_in(run_cpp("finetune", folder, tmp_path / "ids", *options))
    for dropout, same in ((None, True), (0, False)):
        tn.manual_seed(0)
        own = list(fine_tune(GPT2.load(folder, dropout), TEXT, 3, 4, 16, 5e-5))
        assert (losses == pytest.approx(own, abs=1e-4)) == same


def test_bad_input_is_named(folder, tmp_path):
    model = GPT2.load(folder)
    with pytest.raises(tn.IndexOutOfRange, match="token 101"):
        tokens_of(model, [101])
    assert "token 101" in run_cpp("generate", folder, "--tokens", 101, status=1)
    with pytest.raises(tn.InvalidArgument, match="64 positions"):
        tokens_of(model, TEXT[:16])
    assert "64 positions" in run_cpp("generate", folder, "--tokens", *TEXT[:16], status=1)

    (tmp_path / "model.safetensors").symlink_to(folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())
    for text, words in [
        ("{", "config.json"),
        (json.dumps(settings | {"n_head": 0}), "n_head"),
        (json.dumps(settings | {"model_type": "bert"}), "model_type"),
        (json.dumps(settings | {"vocab_size": 100}), "wte.weight"),
        (json.dumps(settings | {"n_layer": 3}), "h.2."),
    ]:
        (tmp_path / "config.json").write_text(text)
        with pytest.raises(tn.Error, match=words):
            GPT2.load(tmp_path)
        assert words in run_cpp("generate", tmp_path, "--tokens", 1, status=1)


def test_the_python_program_tunes_on_text_and_continues_it(folder, tmp_path, monkeypatch, capsys):
    tokenizers = pytest.importorskip("tokenizers")
    words = {f"w{i}": i for i in range(TINY.vocab_size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    text = tmp_path / "text"
    text.write_text("w5 w9 w2 " * 30)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["main.py", *map(str, arguments)])
        program.main()
        return capsys.readouterr().out

    assert run("tokenize", folder, text).startswith("5 9 2 5 ")
    tuned = tmp_path / "tuned"
    run("finetune", folder, text, "--output", tuned, "--steps", 40, "--length", 8, "--lr", 1e-2)
    assert run("generate", tuned, "w9", "--count", 5) == "w9 w2 w5 w9 w2 w5\n"
    ids = tmp_path / "ids"
    ids.write_text(run("tokenize", tuned, text))
    for output in (tuned, tmp_path / "more"):
        run_cpp("finetune", tuned, ids, "--output", output, "--steps", 1, "--length", 8)
        assert run("generate", output, "w9", "--count", 5) == "w9 w2 w5 w9 w2 w5\n"
    with pytest.raises(SystemExit, match="too few"):
        run("finetune", folder, text, "--output", tuned)


@pytest.mark.full
def test_the_benchmarks_check_and_report(tmp_path):
    options = ["--suites", "gpt2-train", "gpt2-generate", "--shapes", "2x4x1x16", "--rounds", "1"]
    command = [
        sys.executable,
        ROOT / "bench" / "compare.py",
        *options,
        "--json",
        tmp_path / "a.json",
    ]
    subprocess.run(command, check=True)
    tables = json.loads((tmp_path / "a.json").read_text())["tables"]
    assert [table["rows"][0]["ratios"]["eager"] > 0 for table in tables] == [True, True]


def transformers_model(folder):
    transformers = pytest.importorskip("transformers")
    return torch_gpt2.TransformersGPT2(transformers.GPT2LMHeadModel.from_pretrained(folder))


@pytest.mark.full
def test_transformers_reads_a_saved_model_and_agrees_with_the_plain_one(folder, peer, tmp_path):
    GPT2.load(folder).save(tmp_path)
    assert_logits(
        transformers_model(tmp_path).logits(torch.tensor([PROMPT]))[0], peer, PROMPT, 1e-4
    )


def published_folder(name):
    pytest.importorskip("transformers")
    try:
        return program.find_model(name, program.FILES)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")


@pytest.mark.full
@pytest.mark.xfail(reason="1.2e-3 from PyTorch's float32, which is itself 8e-4 from its float64")
def test_logits_that_pass_300_match_transformers():
    folder = published_folder("openai-community/gpt2")
    passage = program.load_tokenizer(folder).encode((ROOT / "LICENSE").read_text()).ids[200:264]
    found = logits_of(GPT2.load(folder, dropout=0), passage)
    assert_logits(found, transformers_model(folder), passage)


@pytest.mark.full
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_matches_transformers(name, device, tmp_path):
    folder = published_folder(name)
    peer, model = transformers_model(folder), GPT2.load(folder, dropout=0, device=device)
    text = program.load_tokenizer(folder).encode((ROOT / "LICENSE").read_text()).ids
    prompt = program.load_tokenizer(folder).encode("The history of computing began when").ids
    expected = greedy(peer, prompt)
    assert_logits(logits_of(model, prompt + expected), peer, prompt + expected)
    assert tokens_of(model, prompt) == expected
    losses = list(fine_tune(model, text, 10, 2, 32, 5e-5))
    del model

    on = ["--device", device]
    run_cpp("logits", folder, *on, "--output", tmp_path / "a.safetensors", "--tokens", *prompt)
    assert_logits(tn.load(tmp_path / "a.safetensors")["logits"], peer, prompt)
    assert cpp_tokens(folder, prompt, *on, "--capture") == expected
    (tmp_path / "ids").write_text(" ".join(map(str, text)))
    options = ["--steps", 10, "--batch", 2, "--length", 32, "--dropout", 0]
    output = run_cpp("finetune", folder, tmp_path / "ids", *on, "--output", tmp_path, *options)
    (tmp_path / "model.safetensors").unlink()
    # In float32, transformers' own losses stray by 3e-3 within three steps.
    peer.model.double()
    expected = pytest.approx(peer_losses(peer, text, 2, 32, 5e-5), abs=1e-3)
    assert losses == expected and losses_in(output) == expected
