"""GPT-2 in plain PyTorch, on its fused ops: the peer of examples/gpt2 in benchmarks and tests."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def random_weights(config: Any, scale: float = 0.02) -> dict[str, Tensor]:
    """Seeded normal values, about 1 for the norms' weights, under the published names."""
    # Models are made on several threads at once, so the global generator will not do.
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator) * scale

    width, inner = config.n_embd, config.n_inner or 4 * config.n_embd
    layer: dict[str, tuple[int, ...]] = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, inner),
        "mlp.c_proj": (inner, width),
    }
    shapes = {f"h.{i}.{name}": layer[name] for i in range(config.n_layer) for name in layer}
    weights = {
        "wte.weight": normal(config.vocab_size, width),
        "wpe.weight": normal(config.n_positions, width),
    }
    for name, shape in (shapes | {"ln_f": (width,)}).items():
        weights[f"{name}.weight"] = normal(*shape) + ("ln_" in name)
        weights[f"{name}.bias"] = normal(shape[-1])
    return weights


class PlainGPT2:
    """It has copies of `weights`, and no dropout."""

    def __init__(self, config: Any, weights: Mapping[str, Tensor], **options: Any) -> None:
        self.config = config
        self.weights = {k: w.to(**options, copy=True).requires_grad_() for k, w in weights.items()}

    def parameters(self) -> list[Tensor]:
        return list(self.weights.values())

    def logits(self, ids: Tensor) -> Tensor:
        return self._head(self._hidden(ids))

    def loss(self, rows: Tensor) -> Tensor:
        return F.cross_entropy(self.logits(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())

    @torch.inference_mode()
    def greedy(self, ids: Tensor, count: int) -> Tensor:
        config, (batch, length) = self.config, ids.shape
        head = config.n_embd // config.n_head
        shape = (config.n_layer, 2, batch, config.n_head, length + count, head)
        cache, start, found = self.weights["wte.weight"].new_empty(shape), 0, []
        for _ in range(count):
            hidden = self._hidden(ids, cache, start)
            start += ids.shape[1]
            ids = self._head(hidden[:, -1:]).argmax(-1)
            found.append(ids)
        return torch.cat(found, 1)

    def _hidden(self, ids: Tensor, cache: Tensor | None = None, start: int = 0) -> Tensor:
        (batch, count), end = ids.shape, start + ids.shape[1]
        x = F.embedding(ids, self.weights["wte.weight"]) + self.weights["wpe.weight"][start:end]
        for i in range(self.config.n_layer):
            joined = self._project(f"h.{i}.attn.c_attn", self._norm(f"h.{i}.ln_1", x))
            parts = joined.view(batch, count, 3, self.config.n_head, -1)
            query, key, value = (part.transpose(1, 2) for part in parts.unbind(2))
            if cache is not None:
                cache[i, :, :, :, start:end] = parts[:, :, 1:].permute(2, 0, 3, 1, 4)
                key, value = cache[i, :, :, :, :end]
            y = F.scaled_dot_product_attention(query, key, value, is_causal=count > 1)
            x = x + self._project(f"h.{i}.attn.c_proj", y.transpose(1, 2).flatten(2))
            y = self._project(f"h.{i}.mlp.c_fc", self._norm(f"h.{i}.ln_2", x))
            x = x + self._project(f"h.{i}.mlp.c_proj", F.gelu(y, approximate="tanh"))
        return x

    def _head(self, x: Tensor) -> Tensor:
        return F.linear(self._norm("ln_f", x), self.weights["wte.weight"])

    def _project(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self.weights[f"{name}.weight"].T, self.weights[f"{name}.bias"])

    def _norm(self, name: str, x: Tensor) -> Tensor:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return F.layer_norm(x, x.shape[-1:], weight, bias, self.config.layer_norm_epsilon)


class TransformersGPT2:
    """The same calls on a `GPT2LMHeadModel` in eval mode."""

    def __init__(self, model: Any) -> None:
        self.model = model.eval()

    def parameters(self) -> list[Tensor]:
        return list(self.model.parameters())

    def logits(self, ids: Tensor) -> Tensor:
        logits: Tensor = self.model(ids, use_cache=False).logits
        return logits

    def loss(self, rows: Tensor) -> Tensor:
        return F.cross_entropy(self.logits(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())

    @torch.inference_mode()
    def greedy(self, ids: Tensor, count: int) -> Tensor:
        past, found = None, []
        for _ in range(count):
            output = self.model(ids, past_key_values=past, use_cache=True, logits_to_keep=1)
            past, ids = output.past_key_values, output.logits.argmax(-1)
            found.append(ids)
        return torch.cat(found, 1)


def training_step(
    model: PlainGPT2 | TransformersGPT2, optimizer: torch.optim.Optimizer, rows: Tensor
) -> Tensor:
    loss = model.loss(rows)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()
