"""The suites, by the names that `--suites` takes. Each makes its tables from the settings."""

from collections.abc import Callable, Iterable

from cases import Settings, Table
from suites import (
    arrays,
    attention,
    attention_recipes,
    blocks,
    convolutions,
    everyday,
    gemms,
    host,
    language,
    layers,
    llama_step,
    losses,
    models,
    recipes,
    scaling,
    softmax,
)

SUITES: dict[str, Callable[[Settings], Iterable[Table]]] = {
    "forward": layers.forward,
    "backward": layers.backward,
    "softmax": softmax.both_ways,
    "epilogues": layers.epilogues,
    "reduced": losses.reduced_outputs,
    "loss": losses.linear_cross_entropy,
    "matmul": gemms.matmul,
    "layouts": gemms.layouts,
    "fp8": gemms.fp8,
    "int8": gemms.int8,
    "recipes": recipes.recipes,
    "attention": attention.both_ways,
    "attention-recipes": attention_recipes.recipes,
    "attention-long": attention.long_sequence,
    "decoding": attention.decoding,
    "mlp": blocks.mlps,
    "step": blocks.training_step,
    "models": models.training,
    "more-models": models.variants,
    "deterministic": models.deterministic,
    "conv": convolutions.layers,
    "resnet": convolutions.resnet,
    "resnet-step": convolutions.resnet_step,
    "scaling": scaling.growth,
    "host": host.small_calls,
    "arrays": arrays.functions,
    "everyday": everyday.operations,
    "gpt2-train": language.training,
    "gpt2-generate": language.generation,
    "llama": llama_step.training,
}
DEFAULT_SUITES = ("forward", "backward", "softmax")
