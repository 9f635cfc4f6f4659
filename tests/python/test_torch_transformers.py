"""Both fronts of the matcher, on tiny models from `transformers`."""

import copy

import pytest
import torch

import tenfuse.torch as tt
from conftest import FULL
from fused_models import assert_same, pair_of, results_and_gradients
from reference import assert_close, launches
from tenfuse.torch import _backend, _matcher
from tenfuse.torch._backend import compile_graph

transformers = pytest.importorskip("transformers")

# What each one's feed-forward block becomes.
ARCHITECTURES = {
    "llama": "gated_mlp with silu",
    "gemma2": "gated_mlp with gelu_tanh",
    "phi3": "gated_mlp with silu",
    "qwen2_moe": "gated_mlp with silu",
    "gpt2": "mlp with gelu_tanh",
    "gpt_neox": "mlp with gelu",
    "nemotron": "mlp with its own activation",
    "opt": "mlp with relu",
    "bert": "mlp with gelu",
    "distilbert": "mlp with gelu",
    "t5": "mlp with relu",
    "vit": "mlp with gelu",
}
SIZES = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "dim", "embedding_size"), 32),
    **dict.fromkeys(("word_embed_proj_dim", "emb_dim", "hidden_size_per_layer_input"), 32),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "d_ff", "hidden_dim", "n_inner"), 48),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 48),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "ffn_hidden_size", "dff"), 48),
    **dict.fromkeys(("num_hidden_layers", "num_layers", "n_layer", "n_layers"), 2),
    **dict.fromkeys(("encoder_layers", "decoder_layers", "num_decoder_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "n_head", "n_heads"), 2),
    **dict.fromkeys(("num_heads", "encoder_attention_heads", "decoder_attention_heads"), 2),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("head_dim", "d_kv", "kv_lora_rank", "q_lora_rank", "image_size"), 16),
    **dict.fromkeys(("n_group", "topk_group", "pad_token_id", "bos_token_id", "eos_token_id"), 1),
    **{"num_experts_per_tok": 2, "vocab_size": 64, "patch_size": 8, "rotary_dim": 8},
}
MOST_PARAMETERS = 20e6


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """Some architectures would fetch a kernel or a config."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def long(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def tiny(name, **sizes):
    """The architecture with random weights, and no dropout."""
    kind = transformers.CONFIG_MAPPING[name]
    defaults = kind().to_dict()
    settings = {key: size for key, size in SIZES.items() if key in defaults}
    settings |= {key: 0.0 for key, x in defaults.items() if "drop" in key and type(x) is float}
    settings |= {"use_cache": False} if "use_cache" in defaults else {}
    if isinstance(defaults.get("layer_types"), list):
        settings["layer_types"] = defaults["layer_types"][:2]
    if "qk_rope_head_dim" in defaults:  # Latent attention derives its widths from these.
        settings.pop("head_dim", None)
        settings |= dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 8)
    config = kind(**settings | sizes)
    if name in ("t5", "vit"):
        factory = transformers.AutoModel
    elif kind in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        factory = transformers.AutoModelForMaskedLM
    else:
        factory = transformers.AutoModelForCausalLM
    with torch.device("meta"):
        if factory.from_config(config).num_parameters() > MOST_PARAMETERS:
            raise ValueError("these settings do not make it tiny")
    model = factory.from_config(config).float().train()
    # As they start, biases are zero and the feed-forward blocks hardly matter.
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def batch(name, length=6):
    if name == "vit":
        return {"pixel_values": torch.randn(2, 3, 16, 16)}
    tokens = torch.randint(2, 64, (2, length))
    mask = torch.ones_like(tokens)
    mask[1, -2:] = 0
    last = "decoder_input_ids" if name == "t5" else "labels"
    return {"input_ids": tokens, "attention_mask": mask, last: tokens}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_model_is_fused_and_stays_the_same_model(name):
    plain, fused = pair_of(tiny(name))
    assert assert_same(plain, fused, **batch(name))
    assert tt.explain(fused).count(ARCHITECTURES[name]) >= 2, tt.explain(fused)
    if name in ("llama", "gemma2", "phi3"):
        assert "rms_norm" in tt.explain(fused) and "rope" in tt.explain(fused)
    assert ("linear_cross_entropy" in tt.explain(fused)) == (name not in ("t5", "vit"))


@pytest.mark.parametrize("name", ["llama", "qwen2_moe", "bert", "gpt2"])
def test_a_model_in_bfloat16_is_as_accurate_on_a_gpu(name, cuda):
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "max_position_embeddings": 256}
    sizes |= {"llama": {"head_dim": 64}, "gpt2": {"n_embd": 128}}.get(name, {})
    # With every expert chosen, rounding cannot change a token's route.
    plain, fused = pair_of(tiny(name, **sizes, num_experts_per_tok=4).cuda().bfloat16())
    tokens = torch.randint(2, 64, (2, 130), device="cuda")
    inputs = {"input_ids": tokens, "labels": tokens}
    exact, theirs, ours = (
        results_and_gradients(model, (), inputs)
        for model in (copy.deepcopy(plain).float(), plain, fused)
    )
    largest = max(x.norm() for x in exact if x is not None)
    for found, expected, right in zip(ours[1:], theirs[1:], exact[1:], strict=True):
        if right is not None:
            assert (found - right).norm() <= 3 * (expected - right).norm() + 1e-3 * largest
    assert ("attention" in tt.explain(fused)) or torch.cuda.get_device_capability() != (9, 0)
    assert ("moe" in tt.explain(fused)) == (name == "qwen2_moe")


@pytest.mark.parametrize("name", ["mixtral", long("qwen2_moe")])
def test_experts_are_fused_while_they_are_the_stock_ones(name):
    plain, fused = pair_of(tiny(name))
    experts = next(
        each for each in fused.modules() if hasattr(each, "down_proj") and hasattr(each, "has_gate")
    )
    routing = torch.tensor([[0, 3], [3, 1]]), torch.rand(2, 2)
    assert assert_same(plain, fused, **batch(name))
    with torch.autocast("cpu", torch.bfloat16):
        assert fused(**batch(name)).loss.isfinite()
    assert "Experts): fused: moe" in tt.explain(fused)
    assert launches(lambda: experts(torch.randn(2, 32), *routing))

    experts.act_fn.register_forward_hook(lambda module, args, y: 2 * y)
    assert not launches(lambda: experts(torch.randn(2, 32), *routing))
    assert "left: its activation has a hook" in tt.explain(fused)


@pytest.mark.parametrize(
    ("name", "implementation"),
    [("qwen2_moe", "grouped_mm"), long("mixtral", "batched_mm"), long("mixtral", "eager")],
)
def test_the_backend_fuses_stock_experts(name, implementation, torch_device, monkeypatch):
    plain, found = tiny(name).to(torch_device), []
    plain.config._experts_implementation = implementation
    fuse_graph = _backend.fuse_graph
    monkeypatch.setattr(_backend, "fuse_graph", lambda *given: found.extend(fuse_graph(*given)))
    torch.compiler.reset()
    plain = plain.model.layers[0].mlp
    compiled = torch.compile(copy.deepcopy(plain), backend=compile_graph)
    for length in (5, 7):
        assert_same(plain, compiled, torch.randn(2, length, 32, device=torch_device))
    assert found.count("moe") == (0 if implementation == "eager" else 2)

    found.clear()
    for model in (plain, compiled):
        model.experts._apply_gate = lambda both: both[..., ::2] * both[..., 1::2]
    torch.compiler.reset()
    assert_same(plain, compiled, torch.randn(2, 5, 32, device=torch_device))
    assert "moe" not in found


@pytest.mark.parametrize("name", ["llama", long("gpt2"), long("gemma2")])
def test_layers_that_are_given_a_cache_are_fused_whole_and_share_their_graphs(name, monkeypatch):
    graphs, fuse_graph = [], _matcher.fuse_graph
    monkeypatch.setattr(_matcher, "fuse_graph", lambda *a: graphs.append(a) or fuse_graph(*a))
    kinds = {"layer_types": ["sliding_attention", "full_attention"] * 3, "sliding_window": 4}
    sizes = {"n_layer" if name == "gpt2" else "num_hidden_layers": 6}
    models = pair_of(tiny(name, **sizes, **(kinds if name == "gemma2" else {})))
    assert assert_same(*models, **batch(name), use_cache=True)
    assert tt.explain(models[1]).count(f"{ARCHITECTURES[name]}") == 6
    assert "left" not in tt.explain(models[1]) and len(graphs) <= (5 if name == "gemma2" else 3)

    tokens, results = batch(name, 8)["input_ids"], []
    for model in models:
        cache = transformers.DynamicCache(config=model.config)
        with torch.no_grad():
            logits = [model(x, past_key_values=cache).logits for x in tokens.split([6, 1, 1], 1)]
        results.append([*logits, *[x for each in cache.layers for x in (each.keys, each.values)]])
    for expected, found in zip(*results, strict=True):
        assert_close(found, expected)


def test_a_block_that_reads_another_layers_cache_runs_its_own_code():
    class Sharing(torch.nn.Linear):
        def forward(self, x, cache):
            keys, _ = cache.update(x, x, self.layer_idx)
            return (keys + cache.layers[0].keys) @ self.weight + x

    class Layer(torch.nn.Sequential):
        def forward(self, x):
            cache = transformers.DynamicCache(config=transformers.LlamaConfig(num_hidden_layers=2))
            cache.update(2 * x, 2 * x, 0)
            return self[0](x, cache), cache.layers[1].keys

    class Block(torch.nn.Sequential):
        def forward(self, x, cache):
            return self[0](x, cache).relu()

    plain = Layer(Block(Sharing(8, 8)))
    plain[0][0].layer_idx = 1
    fused = copy.deepcopy(plain)
    tt.fuse_modules(fused[0])
    assert not assert_same(plain, fused, torch.randn(2, 2, 3, 8))
    assert "cannot be traced as one graph" in tt.explain(fused[0])


@pytest.mark.parametrize(
    "change", [None, "hook", long("pre-hook"), long("forward"), "parametrized"]
)
def test_experts_that_a_user_has_changed_keep_their_own_code(change, monkeypatch):
    models, found = [tiny("mixtral", num_hidden_layers=1)], []
    models[0].config._experts_implementation = "grouped_mm"
    models += [copy.deepcopy(models[0]) for _ in range(2)]
    for model in models:
        experts = model.model.layers[0].mlp.experts
        if change == "hook":
            experts.register_forward_hook(lambda module, args, y: y * 50)
        elif change == "pre-hook":
            experts.register_forward_pre_hook(lambda module, args: (*args[:2], args[2] * 50))
        elif change == "forward":
            experts.forward = lambda *args, own=experts.forward: own(*args) * 50
        elif change == "parametrized":
            torch.nn.utils.parametrize.register_parametrization(
                experts, "down_proj", torch.nn.Sigmoid()
            )
    fuse_graph = _backend.fuse_graph
    monkeypatch.setattr(_backend, "fuse_graph", lambda *given: found.extend(fuse_graph(*given)))
    torch.compiler.reset()
    assert_same(models[0], torch.compile(models[1], backend=compile_graph), **batch("mixtral"))
    assert ("moe" in found) == (change is None)
    tt.fuse_modules(models[2])
    assert_same(models[0], models[2], **batch("mixtral"))


@pytest.mark.parametrize("name", ["llama", long("bert")])
def test_the_backend_fuses_a_whole_model(name):
    plain = tiny(name)
    torch.compiler.reset()
    compiled = torch.compile(copy.deepcopy(plain), backend=compile_graph)
    assert assert_same(plain, compiled, **batch(name))


def test_the_backend_fuses_a_loss_across_a_graph_break():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = torch.nn.Embedding(64, 8), torch.nn.Linear(8, 64)

        def forward(self, tokens, labels=None):
            logits = self.head(self.table(tokens))
            torch._dynamo.graph_break()
            return logits if labels is None else torch.nn.functional.cross_entropy(logits, labels)

    plain, tokens = Model(), torch.randint(64, (6,))
    torch.compiler.reset()
    compiled = torch.compile(copy.deepcopy(plain), backend=compile_graph)
    assert assert_same(plain, compiled, tokens=tokens, labels=tokens)
    assert type(compiled(tokens)) is torch.Tensor


def test_the_loss_is_compiled_ahead_once_and_leaves_no_trace(torch_device, monkeypatch):
    monkeypatch.setattr("tenfuse.torch._guards.GPU_TYPES", (torch_device,))
    monkeypatch.setattr("tenfuse.torch._kernels_ahead.compile_ahead", lambda *_: None)
    plain, fused = pair_of(tiny("llama", num_hidden_layers=1).to(torch_device))
    inputs = {key: x.to(torch_device) for key, x in batch("llama").items()}
    counts = [launches(lambda: assert_same(plain, fused, **inputs)) for _ in range(3)]
    assert counts[0] > counts[1] == counts[2]


def test_the_default_compiler_meets_no_graph_break():
    plain, fused = pair_of(tiny("llama"))
    torch.compiler.reset()
    assert_same(plain, torch.compile(fused, backend="eager", fullgraph=True), **batch("llama"))


@pytest.mark.parametrize("is_fused_first", [True, long(False)], ids=["after", "before"])
def test_lora_applies_and_can_be_switched_off_and_merged(is_fused_first):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, config)

    plain, inputs = tiny("llama"), batch("llama")
    fused = copy.deepcopy(plain)
    if is_fused_first:
        tt.fuse_modules(fused)
        assert assert_same(plain, fused, **inputs)
    plain, fused = adapted(plain), adapted(fused)
    if not is_fused_first:
        tt.fuse_modules(fused)
    assert assert_same(plain, fused, **inputs)
    with plain.disable_adapter(), fused.disable_adapter():
        assert_same(plain, fused, **inputs)
    assert assert_same(plain.merge_and_unload(), fused.merge_and_unload(), **inputs)


def test_checkpointing_autocast_and_hidden_states_give_what_they_gave():
    plain, fused = pair_of(tiny("gpt2"))
    for model in (plain, fused):
        model.gradient_checkpointing_enable()
    assert assert_same(plain, fused, **batch("gpt2"), output_hidden_states=True)
    with torch.autocast("cpu", torch.bfloat16):
        assert assert_same(plain, fused, **batch("gpt2", 9), precision="bfloat16")


def test_hooks_that_collect_outputs_cost_only_the_calls_that_ask_for_them(monkeypatch):
    graphs, fuse_graph = [], _matcher.fuse_graph
    monkeypatch.setattr(_matcher, "fuse_graph", lambda *a: graphs.append(a) or fuse_graph(*a))
    plain, fused = pair_of(tiny("llama", num_hidden_layers=4, attn_implementation="eager"))
    assert assert_same(plain, fused, **batch("llama"), output_hidden_states=True)
    assert "left" not in tt.explain(fused) and len(graphs) == 2
    assert assert_same(plain, fused, **batch("llama"), output_attentions=True)
    assert assert_same(plain, fused, **batch("llama"))
    assert "left" not in tt.explain(fused)


def test_packed_sequences_a_cache_and_attention_weights_give_what_they_gave():
    plain, fused = pair_of(tiny("llama"))
    tokens, positions = batch("llama")["input_ids"][:1], torch.tensor([[0, 1, 2, 3, 0, 1]])
    assert assert_same(plain, fused, input_ids=tokens, labels=tokens, position_ids=positions)
    assert assert_same(plain, fused, **batch("llama"), use_cache=True, num_items_in_batch=7)
    for model in (plain, fused):
        model.set_attn_implementation("eager")
    assert assert_same(plain, fused, **batch("llama"), output_attentions=True)


@pytest.mark.parametrize(("accumulated", "bf16"), [long(1, False), (4, False), (1, True)])
def test_the_trainer_takes_the_same_step_and_never_computes_logits(accumulated, bf16, tmp_path):
    pytest.importorskip("accelerate")

    def collate(rows):
        tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        padding = tokens == 0
        labels = tokens.masked_fill(padding, -100)
        return {"input_ids": tokens, "attention_mask": ~padding, "labels": labels}

    def step(model, accumulated):
        arguments = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=8 // accumulated,
            gradient_accumulation_steps=accumulated,
            max_steps=1, optim="sgd", learning_rate=1.0, max_grad_norm=0, bf16=bf16, use_cpu=True,
            save_strategy="no", report_to=[], disable_tqdm=True, remove_unused_columns=False,
        )  # fmt: skip
        trainer = transformers.Trainer(model, arguments, collate, rows)
        return [torch.tensor(trainer.train().training_loss), *model.parameters()]

    rows, logits = [torch.randint(2, 64, (length,)) for length in range(3, 11)], []
    plain, fused = pair_of(tiny("llama"))
    fused.register_forward_hook(lambda _, __, outputs: logits.append(outputs.logits))
    for found, expected in zip(step(fused, accumulated), step(plain, 1), strict=True):
        assert_close(found, expected, "bfloat16" if bf16 else None)
    assert len(logits) == accumulated and not any(x._step.head.is_computed for x in logits)


@pytest.mark.parametrize("use_cache", [False, True])
def test_deterministic_mode_takes_our_attention_and_keeps_the_padding(use_cache):
    plain, fused = pair_of(tiny("qwen3"))
    torch.use_deterministic_algorithms(True)
    try:
        assert assert_same(plain, fused, **batch("qwen3"), use_cache=use_cache)
        with torch.profiler.profile() as profile:
            fused(**batch("qwen3"), use_cache=use_cache)
    finally:
        torch.use_deterministic_algorithms(False)
    assert not any("aten::scaled_dot_product" in event.name for event in profile.events())
    assert "rms_norm" in tt.explain(fused) and "gated_mlp" in tt.explain(fused)


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_attention_over_long_sequences_is_ours_on_the_cpu(name):
    plain, fused = pair_of(tiny(name, max_position_embeddings=256))
    for length, padding in [(20, 3), (130, 0), (150, 40), (30, 0)]:
        tokens = torch.randint(3, 64, (2, length))
        mask = torch.arange(length) >= torch.tensor([[0], [padding]])
        inputs = {"input_ids": tokens, "labels": tokens, "attention_mask": mask, "use_cache": False}
        assert assert_same(plain, fused, **inputs)
        with torch.profiler.profile() as profile:
            fused(**inputs)
        is_theirs = any("aten::scaled_dot_product" in event.name for event in profile.events())
        assert is_theirs == (length < 128)


def test_generation_and_saving_give_what_they_gave(tmp_path):
    plain, fused = pair_of(tiny("llama").eval())
    prompt = batch("llama")["input_ids"]
    options = {"max_new_tokens": 4, "do_sample": False, "use_cache": True}
    assert torch.equal(fused.generate(prompt, **options), plain.generate(prompt, **options))
    for name, model in {"plain": plain, "fused": fused}.items():
        model.save_pretrained(tmp_path / name)
    for file in (tmp_path / "plain").iterdir():
        assert file.read_bytes() == (tmp_path / "fused" / file.name).read_bytes()


def assert_as_accurate(plain, fused, inputs):
    """For a model that magnifies rounding: ours is as near to float64's results as PyTorch's."""
    exact = results_and_gradients(copy.deepcopy(plain).double(), (), inputs)
    theirs, ours = results_and_gradients(plain, (), inputs), []
    count = launches(lambda: ours.extend(results_and_gradients(fused, (), inputs)))
    for found, expected, right in zip(ours, theirs, exact, strict=True):
        assert (found is None) == (expected is None)
        if found is not None and (found - right).norm() > 4 * (expected - right).norm():
            assert_close(found, expected)
    return count > 0


def every_architecture():
    if not FULL:
        return ["each"]
    from transformers.models.auto import modeling_auto as auto

    return sorted(
        {*auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES}
    )


@pytest.mark.full
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("front", ["fuse_modules", "backend", "with_cache_as_on_a_gpu"])
@pytest.mark.parametrize("name", every_architecture())
def test_no_architecture_is_wrong_or_raises(name, front, record_property, monkeypatch):
    inputs = batch(name)
    if front == "with_cache_as_on_a_gpu":
        monkeypatch.setattr("tenfuse.torch._guards.GPU_TYPES", ("cpu",))
        monkeypatch.setattr("tenfuse.torch._sdpa._is_faster", lambda *_: True)
        inputs["use_cache"] = True
    try:
        plain = tiny(name)
        assert_same(copy.deepcopy(plain), copy.deepcopy(plain), **inputs)
    except Exception as error:
        pytest.skip(f"it does not run from a tiny config, even unfused: {error!r:.100}")
    torch.compiler.reset()
    if front == "backend":
        fused = torch.compile(copy.deepcopy(plain), backend=compile_graph)
    else:
        fused = pair_of(plain)[1]
    try:
        record_property("is_fused", assert_same(plain, fused, **inputs))
    except AssertionError:
        record_property("is_fused", assert_as_accurate(plain, fused, inputs))
    record_property("explanation", tt.explain(fused))
