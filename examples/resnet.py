"""Classifies pictures with a ResNet that timm has published. It needs Pillow, and no PyTorch.

    python examples/resnet.py cat.jpg
    python examples/resnet.py cat.jpg dog.png --model path/to/folder --device cuda --dtype bfloat16

A model is a folder with config.json and model.safetensors, or the name of one on the Hugging Face
Hub, which `huggingface_hub` downloads.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tenfuse as tn
from tenfuse import nn

# The blocks in each of the four stages, and whether they are bottlenecks.
ARCHITECTURES = {
    "resnet18": ((2, 2, 2, 2), False),
    "resnet34": ((3, 4, 6, 3), False),
    "resnet50": ((3, 4, 6, 3), True),
}


class Chain(nn.Module):
    """Convolutions "conv1", "conv2"..., each followed by its norm "bn1", "bn2"... and a ReLU."""

    def __init__(self, widths: Sequence[int], kernels: Sequence[int], strides: Sequence[int]):
        self.names = [(f"conv{i + 1}", f"bn{i + 1}") for i in range(len(kernels))]
        for i, (conv, norm) in enumerate(self.names):
            inputs, outputs, kernel = widths[i], widths[i + 1], kernels[i]
            layer = nn.Conv2d(inputs, outputs, kernel, strides[i], kernel // 2, bias=False)
            self.register_module(conv, layer)
            self.register_module(norm, nn.BatchNorm2d(outputs))

    def run_chain(self, x: tn.Tensor, skip: tn.Tensor | None = None) -> tn.Tensor:
        """`skip` joins before the last ReLU. Both run in the kernel of the layer before them."""
        for index, names in enumerate(self.names, 1):
            conv, norm = (getattr(self, name) for name in names)
            added = skip if index == len(self.names) else None
            x = conv(x, "relu", added) if norm is None else norm(conv(x), "relu", added)
        return x

    def fold_norms(self) -> None:
        """Moves each norm into its convolution's weights. This is for inference only."""
        for conv, norm in self.names:
            setattr(self, conv, nn.fuse_conv_bn_eval(getattr(self, conv), getattr(self, norm)))
            setattr(self, norm, None)


class Block(Chain):
    def __init__(self, inputs: int, outputs: int, stride: int, bottleneck: bool) -> None:
        if bottleneck:
            super().__init__(
                [inputs, outputs // 4, outputs // 4, outputs], [1, 3, 1], [1, stride, 1]
            )
        else:
            super().__init__([inputs, outputs, outputs], [3, 3], [stride, 1])
        self.downsample = nn.Sequential()
        if stride != 1 or inputs != outputs:
            self.downsample.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(outputs))

    def forward(self, x: tn.Tensor) -> tn.Tensor:
        return self.run_chain(x, skip=self.downsample(x))

    def fold_norms(self) -> None:
        super().fold_norms()
        if layers := self.downsample.children():
            conv, norm = layers
            assert isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d)
            self.downsample = nn.Sequential(nn.fuse_conv_bn_eval(conv, norm))


class ResNet(Chain):
    """Its state-dict keys are those of timm and torchvision."""

    def __init__(self, architecture: str = "resnet18", classes: int = 1000) -> None:
        super().__init__([3, 64], [7], [2])
        depths, bottleneck = ARCHITECTURES[architecture]
        inputs = 64
        for stage, depth in enumerate(depths):
            outputs = (256 if bottleneck else 64) << stage
            blocks = [Block(inputs, outputs, 2 if stage else 1, bottleneck)]
            blocks += [Block(outputs, outputs, 1, bottleneck) for _ in range(depth - 1)]
            self.register_module(f"layer{stage + 1}", nn.Sequential(*blocks))
            inputs = outputs
        self.fc = nn.Linear(inputs, classes)

    def blocks(self) -> list[Block]:
        stages = (getattr(self, f"layer{stage}") for stage in (1, 2, 3, 4))
        return [block for stage in stages for block in stage.children()]

    def forward(self, x: tn.Tensor) -> tn.Tensor:
        x = tn.max_pool2d(self.run_chain(x), 3, 2, 1)
        for block in self.blocks():
            x = block(x)
        return self.fc.forward(tn.adaptive_avg_pool2d(x, 1)[:, :, 0, 0])

    def fold_norms(self) -> None:
        super().fold_norms()
        for block in self.blocks():
            block.fold_norms()


def model_file(model: str, name: str) -> Path:
    if Path(model).is_dir():
        return Path(model, name)
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise OSError(f"{model} is no folder, and to download it needs huggingface_hub") from None
    return Path(hf_hub_download(model, name))


def load(model: str, device: str = "cpu") -> tuple[ResNet, dict[str, Any]]:
    """The published network in eval mode, and its config."""
    config = json.loads(model_file(model, "config.json").read_bytes())
    architecture = config.get("architecture")
    if architecture not in ARCHITECTURES:
        raise ValueError(f"{model} is a {architecture}; this runs {', '.join(ARCHITECTURES)}")
    network = ResNet(architecture, config["num_classes"])
    network.load_state_dict(tn.load(model_file(model, "model.safetensors")))
    return network.to(device).eval(), config


def read_picture(path: Path, config: dict[str, Any]) -> tn.Tensor:
    """[3, H, W]: the middle of the picture, scaled and normalised as the config says."""
    from PIL import Image, ImageOps

    settings = config["pretrained_cfg"]
    size = settings["input_size"][-1]
    with Image.open(path) as opened:
        picture = ImageOps.exif_transpose(opened).convert("RGB")
    short = int(size / settings["crop_pct"])
    width, height = (short * side // min(picture.size) for side in picture.size)
    picture = picture.resize((width, height), Image.Resampling[settings["interpolation"].upper()])
    left, top = round((width - size) / 2), round((height - size) / 2)
    pixels = np.asarray(picture.crop((left, top, left + size, top + size))) / 255
    normalised = (pixels - settings["mean"]) / settings["std"]
    return tn.asarray(normalised.transpose(2, 0, 1), dtype="float32")


def class_names(config: dict[str, Any], labels: Path | None) -> list[str]:
    """From `labels`, else the config, else timm's list for ImageNet-1k; empty if there is none."""
    if labels:
        return labels.read_text("utf-8-sig").splitlines()
    if isinstance(names := config.get("label_names"), list):
        return names
    # Found but not imported, which would import PyTorch.
    timm = importlib.util.find_spec("timm")
    is_imagenet = config["num_classes"] == 1000 and "in1k" in config["pretrained_cfg"].get(
        "tag", ""
    )
    if timm is None or timm.origin is None or not is_imagenet:
        return []
    folder = Path(timm.origin).parent / "data" / "_info"
    try:
        lines = (folder / "imagenet_synset_to_lemma.txt").read_text().splitlines()
        lemmas = dict(line.split("\t") for line in lines)
        return [lemmas[each] for each in (folder / "imagenet_synsets.txt").read_text().split()]
    except OSError:
        return []


def classify(arguments: argparse.Namespace) -> None:
    network, config = load(arguments.model, arguments.device)
    network.fold_norms()
    if arguments.dtype != "float32":
        network.to(arguments.dtype)
    names = dict(enumerate(class_names(config, arguments.labels)))
    for path in arguments.pictures:
        x = read_picture(path, config).to(arguments.device).astype(arguments.dtype)
        with tn.no_grad():
            chances = tn.softmax(network(x[None]).astype("float32"))[0].to("cpu").numpy()
        print(path)
        for index in np.argsort(-chances)[: arguments.top]:
            print(f"{chances[index]:8.2%} {index:5} {names.get(index, '')}".rstrip())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("pictures", nargs="+", type=Path)
    add("--model", default="timm/resnet18.a1_in1k", help="default: %(default)s")
    add("--device", default="cpu", help="cpu (the default), cuda or webgpu")
    add("--dtype", default="float32", choices=["float64", "float32", "float16", "bfloat16"])
    add("--labels", type=Path, help="class names, one a line; default: timm's, if it is installed")
    add("--top", type=int, default=5, help="how many classes to print (default: 5)")
    try:
        classify(parser.parse_args())
    except (tn.Error, OSError, ValueError, ImportError) as error:
        sys.exit(f"resnet.py: {error}")


if __name__ == "__main__":
    main()
