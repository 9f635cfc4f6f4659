"""examples/llama's generation and its GGUF reader, against `transformers`."""

import math
import sys

import numpy as np
import pytest
import torch

import tenfuse as tn
from processes import ROOT
from reference import as_torch

sys.path.append(str(ROOT / "examples" / "llama"))
import from_gguf
import generate as program
import kv_cache
import pretrained
from llama import Config, Llama

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
gguf = pytest.importorskip("gguf")

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 258}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2}
PROMPTS = [[5, 9, 200, 3, 77, 1, 8], [42], [7, 7, 19]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("llama")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, **HEADS, initializer_range=0.2, eos_token_id=257)
    transformers.LlamaForCausalLM(config).save_pretrained(path)
    return path


def peer_of(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def write_gguf(path, peer, format_for):
    """As llama.cpp's tools do. The peer's weights become what the file holds."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_embedding_length(64)
    writer.add_feed_forward_length(96)
    writer.add_block_count(2)
    writer.add_head_count(8)
    writer.add_head_count_kv(2)
    writer.add_layer_norm_rms_eps(peer.config.rms_norm_eps)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ab", "<end>"])
    writer.add_token_types([1] * 257 + [3])
    writer.add_token_merges(["a b"])
    writer.add_eos_token_id(257)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for key, weight in peer.state_dict().items():
        kind = gguf.GGMLQuantizationType[format_for(key) if weight.ndim == 2 else "F32"]
        stored = gguf.quants.quantize(weight.numpy().copy(), kind)
        weight.copy_(torch.from_numpy(gguf.quants.dequantize(stored, kind)))
        if "q_proj" in key or "k_proj" in key:
            pairs = [
                head + i + half
                for head in range(0, len(stored), 8)
                for i in range(4)
                for half in (0, 4)
            ]
            stored = stored[pairs]
        writer.add_tensor(names.get_name(key, try_suffixes=[".weight"]), stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def greedy_of(peer, count):
    def alone(prompt):
        ids = torch.tensor([prompt])
        return peer.generate(ids, max_new_tokens=count, eos_token_id=None)[
            0, len(prompt) :
        ].tolist()

    return [list(step) for step in zip(*map(alone, PROMPTS), strict=True)]


@pytest.mark.parametrize("captured", [False, True])
def test_a_batch_of_unequal_prompts_goes_on_as_each_does_alone(captured, device, folder):
    model = pretrained.load(folder, device=device)
    found = list(kv_cache.generate(model, PROMPTS, 6, captured=captured))
    assert found == greedy_of(peer_of(folder), 6)


@pytest.mark.parametrize(
    "format_for",
    [lambda key: "F16", lambda key: "Q4_0", lambda key: "Q8_0" if "v_proj" in key else "Q5_0"],
    ids=["f16", "q4_0", "mixed"],
)
def test_a_gguf_file_gives_the_originals_logits(format_for, device, folder, tmp_path):
    peer = peer_of(folder)
    model = from_gguf.load(write_gguf(tmp_path / "a.gguf", peer, format_for), device)
    expected = peer(torch.tensor(PROMPTS[:1])).logits.detach()
    torch.testing.assert_close(
        as_torch(model(tn.asarray(PROMPTS[:1], device=device))), expected, rtol=0, atol=1e-4
    )
    assert list(kv_cache.generate(model, PROMPTS, 4)) == greedy_of(peer, 4)


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "quantized", "quantized bfloat16", "int8"])
def test_logits_keep_their_bits_in_any_batch_decoded_or_trained(
    kind, invariant_device, folder, tmp_path, request
):
    device = invariant_device
    tn.set_batch_invariant(True)
    tn.set_allow_int8_activations(kind == "int8")
    request.addfinalizer(lambda: tn.set_batch_invariant(False))
    request.addfinalizer(lambda: tn.set_allow_int8_activations(False))
    if kind in ("float32", "bfloat16"):
        model = pretrained.load(folder, device=device, dtype=kind)
    else:
        path = write_gguf(tmp_path / "a.gguf", peer_of(folder), lambda key: "Q4_0")
        model = from_gguf.load(path, device, "bfloat16" if "bfloat16" in kind else "float32")
    text = tn.randint(0, 258, (1, 150), device=device)
    trained = model.train()(text).detach()[0]
    model.eval()
    for batch, padding in (1, 0), (3, 5), (64, 11):
        ids = tn.randint(0, 258, (batch, padding + 150), device=device)
        ids[-1, padding:] = text[0]
        cache = kv_cache.Cache(model, [0] * (batch - 1) + [padding], 200)
        first = 0
        for end in range(padding + 126, padding + 131):
            logits = cache.logits_after(ids[:, first:end])[-1]
            assert logits.tobytes() == trained[end - padding - 1].tobytes(), (batch, end)
            first = end
    beside = tn.concat([tn.randint(0, 258, (4, 170), device=device), tn.pad(text, (0, 20))])
    assert model(beside).detach()[-1, :150].tobytes() == trained.tobytes()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_token_takes_eight_launches_a_layer(dtype, cuda):
    def step_of(layers):
        model = Llama(Config(300, 256, 512, layers, 4, 2, 64), cuda, dtype).requires_grad_(False)
        cache, token = kv_cache.Cache(model, [0], 600), tn.ones((1, 1), dtype="int64", device=cuda)
        cache.logits_after(tn.ones((1, 520), dtype="int64", device=cuda))
        cache.fix_shapes()
        return tn.capture(lambda: cache.logits_after(token), cuda)

    def kernels(graph):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            graph.replay()
            tn.synchronize(cuda)
        return sum(event.device_type.name == "CUDA" for event in profile.events())

    assert 0 < kernels(step_of(3)) - kernels(step_of(2)) <= 8


def test_draws_follow_the_top_of_the_softmax(device):
    chances = np.array([0.05, 0.4, 0.1, 0.25, 0.2])
    logits = tn.asarray(np.tile(2 * np.log(chances), (4000, 1)), dtype="float32", device=device)
    for options, kept in ({"top_p": 0.7}, [1, 3, 4]), ({"top_k": 3, "top_p": 0.7}, [1, 3]):
        drawn = kv_cache.Sampling(2, **options).choose(logits, tn.Generator(0)).numpy()
        shares = np.bincount(drawn[:, 0], minlength=5) / 4000
        assert np.flatnonzero(shares).tolist() == kept
        assert shares[kept] == pytest.approx(chances[kept] / chances[kept].sum(), abs=0.03)
    for bad in 0, 1.5, math.nan:
        with pytest.raises(tn.InvalidArgument, match="top_p"):
            kv_cache.Sampling(top_p=bad)


def test_the_program_streams_text_from_a_gguf_file(folder, tmp_path, monkeypatch, capsys):
    path = write_gguf(tmp_path / "a.gguf", peer_of(folder), lambda key: "Q8_0")
    tokenizer = from_gguf.tokenizer_in(tn.load_metadata(path))
    assert tokenizer.encode("ab<end>").ids == [256, 257]

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["generate", *map(str, arguments)])
        program.main()
        return capsys.readouterr()

    ids = tokenizer.encode("grüß ab").ids
    steps = kv_cache.generate(from_gguf.load(path), [ids], 12)
    text, printed = (
        tokenizer.decode(ids + [step[0] for step in steps]),
        run(path, "grüß ab", "--count", 12),
    )
    assert printed.out.removesuffix("\n").rstrip("\ufffd") == text.rstrip("\ufffd")
    assert printed.err.endswith("tokens/s\n")
    both = run(path, "one", "and two", "--temperature", 1, "--top-p", 0.9, "--count", 5).out
    assert "[1] one" in both and "[2] and two" in both
    with pytest.raises(SystemExit, match="needs a token"):
        run(path, "")
    with pytest.raises(SystemExit, match=r"missing\.gguf"):
        run(tmp_path / "missing.gguf", "a")
