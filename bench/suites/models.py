"""A training step of whole models after `fuse_modules`, by the wall clock and with no graphs.

The models are `transformers`' own, on random weights and with no dropout. All sides share one set
of parameters and one AdamW, whose rate is 0, so that their results can be compared.
"""

from __future__ import annotations

import copy
import importlib.util
import time
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import tenfuse.torch as tt
from cases import Case, Contender, Settings, Table
from suites.llama_step import peer_peak_bytes, with_liger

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
    has_liger: bool = False
    adapt: Callable[[Any], Any] = lambda model: model
    """Applied once the model has its dtype."""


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


class Sides:
    """A model's copies, which share its parameters. Each is made on its first use."""

    def __init__(self, settings: Settings, workload: Workload) -> None:
        self.settings, self.workload = settings, workload
        self.models: dict[str, Any] = {}

    @cached_property
    def plain(self) -> Any:
        with torch.device(self.settings.peer_device):
            model = self.workload.make_model().to(self.settings.dtype)
            return self.workload.adapt(model).train()

    @cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        trained = [each for each in self.plain.parameters() if each.requires_grad]
        return torch.optim.AdamW(trained, lr=0, fused=True)

    def model(self, side: str) -> Any:
        if side not in self.models:
            model: Any = copy.deepcopy(self.plain, {id(x): x for x in self.plain.parameters()})
            if side == "tenfuse":
                tt.fuse_modules(model)
            elif side == "Liger":
                model = with_liger(model)
            elif side == "torch.compile":
                model = torch.compile(model)
            elif side == "our backend":
                # By name it is found only in an installed package.
                from tenfuse.torch._backend import compile_graph

                model = torch.compile(model, backend=compile_graph)
            self.models[side] = model
        return self.models[side]

    def loss(self, model: Any, x: Tensor, labels: Tensor) -> Any:
        if isinstance(self.plain, nn.Sequential):
            return nn.functional.mse_loss(model(x), labels)
        return model(x, labels=labels).loss

    def step(self, side: str, x: Tensor, labels: Tensor) -> list[Tensor]:
        """The loss, and the gradient of the last parameter."""
        model = self.model(side)
        if self.workload.is_deterministic:
            torch.use_deterministic_algorithms(True)
        loss = self.loss(model, x, labels)
        loss.backward()
        gradient = self.optimizer.param_groups[0]["params"][-1].grad
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.workload.is_deterministic:
            torch.use_deterministic_algorithms(False)
        # An adapter is float32, but its gradient has passed through the model's dtype.
        return [loss.to(self.settings.dtype), gradient.to(self.settings.dtype)]

    def in_float32(self, *batch: Tensor) -> list[Tensor]:
        """What `step` gives, from a plain copy of the model in float32."""
        model = copy.deepcopy(self.plain).float()
        *earlier, last = (each for each in model.parameters() if each.requires_grad)
        for each in earlier:
            each.requires_grad_(False)
        loss = self.loss(model, *(x.float() if x.is_floating_point() else x for x in batch))
        return [loss, *torch.autograd.grad(loss, last)]

    def first_step_seconds(self, side: str) -> float:
        batch = self.workload.make_batch()
        self.optimizer.param_groups[0]["params"][-1].sum().item()
        start = time.perf_counter()
        self.step(side, *batch)[0].item()
        return time.perf_counter() - start

    def peak_gigabytes(self, side: str) -> str:
        """Above the weights and the optimizer's state."""
        step = partial(self.step, side, *self.workload.make_batch())
        return f"{peer_peak_bytes(step) / 1e9:.1f}"


def _case(settings: Settings, workload: Workload) -> Case:
    sides, peers = Sides(settings, workload), ["eager"]
    if workload.has_liger and importlib.util.find_spec("liger_kernel"):
        peers.append("Liger")
    compiled = ["torch.compile", "our backend"] if settings.compile else []
    ours, *others = (
        Contender(side, partial(sides.step, side), is_peer=side != "our backend")
        for side in ("tenfuse", *peers, *compiled)
    )

    def notes() -> dict[str, str]:
        measured = [side for side in ("tenfuse", *peers) if side in sides.models]
        return {f"{side}, GB": sides.peak_gigabytes(side) for side in measured if settings.on_gpu}

    label, make_batch = workload.label, workload.make_batch
    return Case(label, make_batch, ours, others, notes=notes, precise=sides.in_float32)


def _table(settings: Settings, title: str, workloads: list[Workload]) -> Table:
    cases = [_case(settings, each) for each in workloads]
    return Table(title, cases, in_graphs=False, calls_per_turn=2 if settings.on_gpu else 1)


def llama_workload(settings: Settings, label: str = "Llama 1.2B") -> Workload:
    llama = partial(_transformer, "CausalLM", "llama", **_LLAMA)
    return _text(settings, label, llama, 4, 2048)._replace(has_liger=True)


def model_workloads(settings: Settings) -> list[Workload]:
    text, causal = partial(_text, settings), partial(_transformer, "CausalLM")
    bert = partial(_transformer, "MaskedLM", "bert")
    if not settings.on_gpu:
        smollm2 = text("SmolLM2-135M", partial(causal, "llama", **_SMOLLM2), 2, 256)
        return [smollm2, text("BERT base", bert, 4, 128), _vit(settings, 2)]
    return [
        text("BERT base", bert, 32, 512),
        _vit(settings, 128),
        text("GPT-2", partial(causal, "gpt2"), 16, 1024),
        text("Qwen2-MoE 0.8B", partial(causal, "qwen2_moe", **_EXPERTS), 4, 2048),
    ]


def training(settings: Settings) -> Iterator[Table]:
    """BERT, ViT, GPT-2, experts and an MLP: a step with AdamW after fuse_modules."""
    yield _table(settings, "models after fuse_modules", model_workloads(settings))
    if settings.on_gpu:
        mlps = [_mlp(settings, rows) for rows in (8192, 512)]
        yield _table(settings, "an MLP after fuse_modules", mlps)


def llama(settings: Settings) -> Iterator[Table]:
    """On a GPU, the same for Llama, also with LoRA, and beside Liger if that is installed."""
    if settings.on_gpu:
        lora = llama_workload(settings, "with LoRA")._replace(adapt=_with_lora)
        yield _table(settings, "Llama after fuse_modules", [llama_workload(settings), lora])


def deterministic(settings: Settings) -> Iterator[Table]:
    """On a GPU, the same for Llama in PyTorch's deterministic mode. Run it alone."""
    if settings.on_gpu:
        workload = llama_workload(settings, "deterministic")._replace(is_deterministic=True)
        yield _table(settings, "deterministic mode after fuse_modules", [workload])
