"""A training step of whole models after `fuse_modules`, by the wall clock and with no graphs.

The models are `transformers`' own, on random weights and with no dropout. All sides share one set
of parameters and one AdamW, whose rate is 0, so that their results can be compared.
"""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import tenfuse.torch as tt
from cases import Case, Contender, Settings, Table
from tenfuse.torch._backend import compile_graph

_HEADS = ("num_attention_heads", "num_key_value_heads")
_LLAMA = {
    **{"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    **dict(zip(_HEADS, (32, 8), strict=True), vocab_size=128256, tie_word_embeddings=True),
}
_SMOLLM2 = {
    **{"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30},
    **dict(zip(_HEADS, (9, 3), strict=True), vocab_size=49152, tie_word_embeddings=True),
}
_EXPERTS = {
    **{"hidden_size": 1024, "moe_intermediate_size": 512, "num_hidden_layers": 8},
    **{"shared_expert_intermediate_size": 2048, "num_experts": 32, "num_experts_per_tok": 4},
}


class Workload(NamedTuple):
    label: str
    make_model: Callable[[], nn.Module]
    make_batch: Callable[[], list[Tensor]]
    """The input and the labels."""
    is_deterministic: bool = False


def _transformer(task: str, name: str, **sizes: Any) -> Any:
    import transformers

    config = transformers.AutoConfig.for_model(name, **sizes)
    for key, value in config.to_dict().items():
        if key == "use_cache" or ("drop" in key and type(value) is float):
            setattr(config, key, type(value)(0))
    return getattr(transformers, f"AutoModelFor{task}").from_config(config)


def _with_lora(model: Any) -> Any:
    import peft

    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config)


def _text(settings: Settings, label: str, make_model: Any, *shape: int) -> Workload:
    def make_batch() -> list[Tensor]:
        return [torch.randint(1, 30000, shape, device=settings.peer_device)] * 2

    return Workload(f"{label}, {shape[0]}x{shape[1]}", make_model, make_batch)


def _vit(settings: Settings, count: int) -> Workload:
    def make_batch() -> list[Tensor]:
        labels = torch.randint(1000, (count,), device=settings.peer_device)
        return [settings.randn(count, 3, 224, 224), labels]

    make_model = partial(_transformer, "ImageClassification", "vit", num_labels=1000)
    return Workload(f"ViT base, {count} images", make_model, make_batch)


def _mlp(settings: Settings, rows: int) -> Workload:
    return Workload(
        f"MLP 768-3072-768, {rows} rows",
        lambda: nn.Sequential(nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768)),
        lambda: [settings.randn(rows, 768) for _ in range(2)],
    )


class _Sides:
    """A model's copies, which share its parameters."""

    def __init__(self, settings: Settings, workload: Workload) -> None:
        self.workload = workload
        self.models: dict[str, Any] = {}
        with torch.device(settings.peer_device):
            self.plain = workload.make_model().to(settings.dtype).train()
        trained = [each for each in self.plain.parameters() if each.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, lr=0, fused=True)

    def model(self, side: str) -> Any:
        if side not in self.models:
            model: Any = copy.deepcopy(self.plain, {id(x): x for x in self.plain.parameters()})
            if side == "tenfuse":
                tt.fuse_modules(model)
            elif side != "eager":
                model.compile(backend="inductor" if side == "torch.compile" else compile_graph)
            self.models[side] = model
        return self.models[side]

    def step(self, side: str, x: Tensor, labels: Tensor) -> list[Tensor]:
        """The loss, and the gradient of the last parameter."""
        model = self.model(side)
        if self.workload.is_deterministic:
            torch.use_deterministic_algorithms(True)
        if isinstance(model, nn.Sequential):
            loss = nn.functional.mse_loss(model(x), labels)
        else:
            loss = model(x, labels=labels).loss
        loss.backward()
        gradient = self.optimizer.param_groups[0]["params"][-1].grad
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.workload.is_deterministic:
            torch.use_deterministic_algorithms(False)
        return [loss.to(gradient.dtype), gradient]

    def first_step_seconds(self, side: str) -> str:
        batch = self.workload.make_batch()
        start = time.perf_counter()
        self.step(side, *batch)[0].item()
        return f"{time.perf_counter() - start:.1f}"

    def peak_gigabytes(self, side: str) -> str:
        """Above the weights and the optimizer's state."""
        batch = self.workload.make_batch()
        torch.cuda.reset_peak_memory_stats()
        self.step(side, *batch)
        return f"{(torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 1e9:.1f}"


def _case(settings: Settings, workload: Workload) -> Case:
    sides = _Sides(settings, workload)
    others, ready = [Contender("eager", partial(sides.step, "eager"))], {}
    if settings.compile:
        others.append(Contender("torch.compile", partial(sides.step, "torch.compile")))
        others.append(Contender("our backend", partial(sides.step, "backend"), is_peer=False))
        # Timed here, before any kernel has been compiled ahead.
        for side in ("eager", "tenfuse", "torch.compile"):
            ready[f"{side} ready, s"] = sides.first_step_seconds(side)

    def notes() -> dict[str, str]:
        measured = ("tenfuse", "eager") if settings.on_gpu else ()
        return {f"{side}, GB": sides.peak_gigabytes(side) for side in measured} | ready

    our_side = Contender("tenfuse", partial(sides.step, "tenfuse"))
    return Case(workload.label, workload.make_batch, our_side, others, notes=notes)


def _table(settings: Settings, title: str, workloads: list[Workload]) -> Table:
    cases = [_case(settings, each) for each in workloads]
    return Table(title, cases, in_graphs=False, calls_per_turn=2 if settings.on_gpu else 1)


def training(settings: Settings) -> Iterator[Table]:
    """Llama, BERT, ViT, GPT-2 and an MLP: a step with AdamW after fuse_modules."""
    text, bert = partial(_text, settings), partial(_transformer, "MaskedLM", "bert")
    if settings.on_gpu:
        workloads = [
            text("Llama 1.2B", partial(_transformer, "CausalLM", "llama", **_LLAMA), 4, 2048),
            text("BERT base", bert, 32, 512),
            _vit(settings, 128),
            text("GPT-2", partial(_transformer, "CausalLM", "gpt2"), 16, 1024),
            *(_mlp(settings, rows) for rows in (8192, 512)),
        ]
    else:
        smollm2 = partial(_transformer, "CausalLM", "llama", **_SMOLLM2)
        workloads = [
            text("SmolLM2-135M", smollm2, 2, 256),
            text("BERT base", bert, 4, 128),
            _vit(settings, 2),
        ]
    yield _table(settings, "models after fuse_modules", workloads)


def variants(settings: Settings) -> Iterator[Table]:
    """On a GPU, the same for Llama with LoRA, and for a mixture of experts."""
    if settings.on_gpu:
        llama = partial(_transformer, "CausalLM", "llama", **_LLAMA)
        experts = partial(_transformer, "CausalLM", "qwen2_moe", **_EXPERTS)
        workloads = [
            _text(settings, "Llama 1.2B with LoRA", lambda: _with_lora(llama()), 4, 2048),
            _text(settings, "Qwen2-MoE 0.8B", experts, 4, 2048),
        ]
        yield _table(settings, "more models after fuse_modules", workloads)


def deterministic(settings: Settings) -> Iterator[Table]:
    """On a GPU, the same for Llama in PyTorch's deterministic mode. Run it alone."""
    if settings.on_gpu:
        llama = partial(_transformer, "CausalLM", "llama", **_LLAMA)
        workload = _text(settings, "Llama 1.2B", llama, 4, 2048)._replace(is_deterministic=True)
        yield _table(settings, "deterministic mode after fuse_modules", [workload])
