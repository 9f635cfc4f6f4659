"""examples/resnet.py against a plain PyTorch model, and against timm with the published weights."""

import json
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tenfuse as tn
from conftest import FULL
from processes import ROOT
from reference import as_torch, assert_close, randn

EXAMPLE = ROOT / "examples" / "resnet.py"
PUBLISHED = "timm/resnet18.a1_in1k"
example = runpy.run_path(str(EXAMPLE))
seeded = runpy.run_path(str(ROOT / "bench" / "torch_resnet.py"))["seeded"]


@pytest.fixture(scope="module")
def random_model(tmp_path_factory):
    """A folder as timm publishes one, and the PyTorch model whose weights it has."""
    folder, theirs = tmp_path_factory.mktemp("resnet"), seeded(classes=3).eval()
    state = {key: tn.from_dlpack(value) for key, value in theirs.state_dict().items()}
    tn.save(folder / "model.safetensors", state)
    settings = {"input_size": [3, 32, 32], "crop_pct": 1.0, "interpolation": "bilinear"}
    settings |= {"mean": [0.5] * 3, "std": [0.25] * 3}
    config = {"architecture": "resnet18", "num_classes": 3, "pretrained_cfg": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder), theirs


def assert_same_logits(ours, expected, x, device):
    """With the norms as published, and folded."""
    with tn.no_grad():
        plain = ours(tn.from_dlpack(x, device=device))
        ours.fold_norms()
        for found in (plain, ours(tn.from_dlpack(x, device=device))):
            torch.testing.assert_close(as_torch(found), expected, rtol=0, atol=1e-3)


def test_logits_on_random_weights(device, random_model):
    folder, theirs = random_model
    x = randn([1, 3, 40, 33])
    assert_same_logits(example["load"](folder, device)[0], theirs(x).detach(), x, device)


def test_gradients_on_random_weights(torch_device, random_model):
    ours = example["load"](random_model[0], torch_device)[0].to("float64").train()
    theirs = seeded(classes=3).double()
    x, labels = randn([4, 3, 32, 32], "float64"), torch.tensor([0, 1, 2, 1])
    F.cross_entropy(theirs(x), labels).backward()
    x, labels = (tn.from_dlpack(each, device=torch_device) for each in (x, labels))
    tn.cross_entropy(ours(x), labels).backward()
    for key, parameter in ours.named_parameters():
        assert_close(parameter.grad, theirs.get_parameter(key).grad, factor=100)


def test_the_program_classifies_without_pytorch(random_model, tmp_path):
    image = pytest.importorskip("PIL.Image")
    folder, theirs = random_model
    pixels = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
    image.fromarray(pixels).save(tmp_path / "noise.png")
    (tmp_path / "labels.txt").write_text("ant\nbee\ncat\n")
    x = (torch.from_numpy(pixels[:, 8:40]).permute(2, 0, 1) / 255 - 0.5) / 0.25
    chance, best = theirs(x[None])[0].detach().softmax(0).max(0)

    def run(*arguments):
        code = f"sys.modules['torch'] = None; runpy.run_path({str(EXAMPLE)!r}, run_name='__main__')"
        command = [sys.executable, "-c", f"import runpy, sys; {code}", "--model", folder]
        return subprocess.run([*command, *arguments], capture_output=True, text=True, cwd=tmp_path)

    percent, *rest = run("noise.png", "--labels", "labels.txt").stdout.splitlines()[1].split()
    assert rest == [str(best.item()), ["ant", "bee", "cat"][best]]
    assert float(percent.rstrip("%")) == pytest.approx(100 * chance.item(), abs=0.02)
    failed = run("labels.txt")
    assert failed.returncode == 1 and failed.stderr.startswith("resnet.py: cannot identify image")


def test_logits_and_preprocessing_of_the_published_model(device, tmp_path):
    timm = pytest.importorskip("timm")
    image = pytest.importorskip("PIL.Image")
    if device == "webgpu" and "llvmpipe" in tn.describe(device) and not FULL:
        pytest.skip("slow on a software driver: set TENFUSE_TEST_FULL=1")
    try:
        ours, config = example["load"](PUBLISHED, device)
    except OSError as error:
        pytest.skip(f"cannot download {PUBLISHED}: {error}")
    theirs = timm.create_model(PUBLISHED.removeprefix("timm/"), pretrained=True).eval()
    coarse = np.random.default_rng(0).integers(0, 256, (9, 14, 3), np.uint8)
    picture = image.fromarray(coarse).resize((451, 300))
    picture.save(tmp_path / "blobs.png")
    x = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))(picture)
    assert_close(example["read_picture"](tmp_path / "blobs.png", config), x)
    assert_same_logits(ours, theirs(x[None]).detach(), x[None], device)
    assert example["class_names"](config, None)[207] == "golden retriever"


@pytest.mark.full
def test_the_benchmark_checks_and_reports(tmp_path):
    command = [sys.executable, ROOT / "bench" / "compare.py", "--json", tmp_path / "a.json"]
    options = ["--suites", "conv", "resnet", "resnet-step", "--shapes", "4x64", "--rounds", "1"]
    subprocess.run([*command, *options], check=True)
    tables = json.loads((tmp_path / "a.json").read_text())["tables"]
    assert [len(table["rows"]) for table in tables] == [10, 2, 1]


def test_the_benchmarks_weights_are_the_same_on_threads_that_draw_at_once():
    with ThreadPoolExecutor(2) as pool:
        first, second = (model.state_dict() for model in pool.map(seeded, [3, 3]))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
