"""examples/llama, against `transformers`."""

import itertools
import json
import subprocess
import sys

import pytest
import torch

import tenfuse as tn
from processes import ROOT
from reference import as_torch

sys.path.append(str(ROOT / "examples" / "llama"))
import finetune
import pretrained

transformers = pytest.importorskip("transformers")

TEXT = [(7 * i * i + i // 5) % 101 for i in range(200)]
TINY = {
    "vocab_size": 101,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
VARIANTS = {
    "tied": {"tie_word_embeddings": True, "pad_token_id": 7},
    "untied": {"attention_bias": True, "head_dim": 16, "rope_parameters": LLAMA3},
}


def tiny_folder(path, variant="tied", **saving):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY, **VARIANTS[variant]))
    with torch.no_grad():
        for vector in (each for each in model.parameters() if each.ndim == 1):
            vector += 0.2 * torch.randn_like(vector)
    model.save_pretrained(path, **saving)
    return path


def peer_of(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def assert_logits(model, peer, prompt, tolerance):
    with tn.no_grad(), torch.no_grad():
        found = as_torch(model(tn.asarray([prompt], device=model.device)))
        expected = peer(torch.tensor([prompt])).logits
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


def peer_losses(peer, text, batch, length, lr):
    tn.manual_seed(0)
    optimizer, losses = torch.optim.AdamW(peer.train().parameters(), lr=lr), []
    for rows in map(torch.tensor, itertools.islice(finetune.batches(text, batch, length), 10)):
        loss = peer(rows, labels=rows).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), finetune.MOST_GRADIENT_NORM)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def check_fine_tuning(folder, device, text, lr, tolerance, output):
    """The logits, ten steps' losses, and the logits of what is saved."""
    model, peer = pretrained.load(folder, device=device), peer_of(folder)
    assert_logits(model, peer, text[:48], tolerance)
    tn.manual_seed(0)
    losses = list(finetune.fine_tune(model, text, 10, 2, 24, lr))
    assert losses == pytest.approx(peer_losses(peer, text, 2, 24, lr), abs=tolerance)
    pretrained.save(model, output, folder)
    assert_logits(model, peer_of(output), text[:48], tolerance)


def test_a_tiny_model_trains_as_in_transformers(device, tmp_path):
    check_fine_tuning(tiny_folder(tmp_path / "a"), device, TEXT, 3e-3, 1e-4, tmp_path / "b")


def test_shards_biases_an_own_head_and_llama_3s_angles(tmp_path):
    folder = tiny_folder(tmp_path, "untied", max_shard_size="40KB")
    assert (folder / "model.safetensors.index.json").exists()
    check_fine_tuning(folder, "cpu", TEXT, 3e-3, 1e-4, folder)


@pytest.mark.parametrize("master_weights", [False, True])
def test_two_runs_in_bfloat16_give_the_same_bytes(master_weights, torch_device, tmp_path):
    folder = tiny_folder(tmp_path)

    def run():
        options = {"device": torch_device, "dtype": "bfloat16", "master_weights": master_weights}
        model = pretrained.load(folder, **options)
        tn.manual_seed(0)
        losses = list(finetune.fine_tune(model, TEXT, 10, 2, 24, 3e-3))
        return losses, [as_torch(x.detach()).view(torch.uint8).tolist() for x in model.parameters()]

    first = run()
    assert run() == first
    assert first[0] == pytest.approx(peer_losses(peer_of(folder), TEXT, 2, 24, 3e-3), abs=0.1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "model_type"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ({"num_attention_heads": 0}, "positive"),
        ({"vocab_size": None}, "lacks 'vocab_size'"),
    ],
)
def test_another_kind_of_model_is_refused(change, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY | change))
    with pytest.raises(tn.FormatError, match=message):
        pretrained.load(tmp_path)


def test_the_program_saves_a_folder_with_its_tokenizer(tmp_path, monkeypatch, capsys):
    tokenizers = pytest.importorskip("tokenizers")
    folder, tuned = tiny_folder(tmp_path / "a"), tmp_path / "b"
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(101)}))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (tmp_path / "text").write_text(" ".join(map(str, TEXT)))

    def run(*options):
        arguments = ["finetune", folder, tmp_path / "text", "--output", tuned, *options]
        monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
        finetune.main()

    run("--steps", 2, "--length", 16, "--lr", 0.01, "--dtype", "bfloat16")
    assert capsys.readouterr().out.count("loss") == 2
    assert finetune.tokens_of(tuned, "3 100") == [3, 100]
    assert not torch.equal(peer_of(tuned).model.norm.weight, peer_of(folder).model.norm.weight)
    with pytest.raises(SystemExit, match="too few"):
        run()


@pytest.mark.full
def test_a_published_model_trains_as_in_transformers(torch_device, tmp_path):
    try:
        folder = finetune.find_model("HuggingFaceTB/SmolLM2-135M-Instruct", finetune.FILES)
    except OSError as error:
        pytest.skip(f"cannot download the model: {error}")
    text = finetune.tokens_of(folder, (ROOT / "LICENSE").read_text())
    check_fine_tuning(folder, torch_device, text, 2e-5, 1e-3, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["torch_dtype"] == "float32"


@pytest.mark.full
def test_the_benchmark_checks_and_reports(tmp_path):
    options = ["--suites", "llama", "--shapes", "2x8x1x64", "--rounds", "1"]
    path = tmp_path / "a.json"
    subprocess.run(
        [sys.executable, ROOT / "bench" / "compare.py", *options, "--json", path], check=True
    )
    (table,) = json.loads(path.read_text())["tables"]
    assert table["rows"][0]["ratios"]["eager"] > 0
