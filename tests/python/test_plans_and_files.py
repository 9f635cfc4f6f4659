"""Plans, files, and the reports on the process."""

import gzip

import numpy as np
import pytest
import torch

import tenfuse as tn
from reference import assert_close


def test_plan_matmul():
    plan = tn.plan_matmul((5, 1, 7, 9), (3, 9, 4))
    assert (plan.batch_shape, plan.batch, plan.m, plan.k, plan.n) == ((5, 3), 15, 7, 9, 4)
    assert (plan.a_batch_strides, plan.b_batch_strides) == ((63, 0), (0, 36))
    assert plan.out_shape == (5, 3, 7, 4)
    with pytest.raises(tn.ShapeMismatch):
        tn.plan_matmul((2, 3), (2, 3))


def test_a_plan_reports_its_kernel_and_runs_with_a_packed_weight(device):
    x, w, bias = torch.randn(5, 32), torch.randn(24, 32), torch.randn(24)
    expected = torch.nn.functional.gelu(x.double() @ w.double().T + bias)
    x, w, bias = (tn.asarray(each, device=device) for each in (x, w, bias))
    plan = tn.GemmPlan(
        tn.GemmDescriptor(5, 24, 32, layout="rcr", epilogue="bias_gelu", device=device)
    )
    sku = plan.sku
    assert (sku.layout, sku.epilogue) == (tn.LayoutSku.Rcr, tn.EpilogueKind.BiasGelu)
    assert sku.epilogue.requires_bias() and sku.epilogue.activation() == "gelu"
    assert sku.target and min(sku.tile) > 0 and (sku.arch is not None) == (device == "cuda")
    assert_close(plan.run(x, w.T, [bias]), expected)
    plan.pack_weight(w.T)
    w[...] = 0
    assert_close(plan.run(x, operands=[bias]), expected)


def test_a_plan_runs_a_custom_epilogue_on_raw_pointers(torch_device):
    a, b, scale, out = (torch.randn(s, device=torch_device) for s in ((8, 16), (16, 4), 4, (8, 4)))
    custom, operands = tn.Epilogue(lambda acc, s: acc * s), [tn.OperandSpec((4,))]
    plan = tn.GemmPlan(
        tn.GemmDescriptor(8, 4, 16, custom=custom, operands=operands, device=torch_device)
    )
    plan.run_pointers(
        a=a.data_ptr(), b=b.data_ptr(), operands=[scale.data_ptr()], out=out.data_ptr()
    )
    assert plan.sku.epilogue == tn.EpilogueKind.Custom
    assert_close(out, a.double() @ b.double() * scale)


def test_a_preference_pins_the_architecture(cuda):
    descriptor = tn.GemmDescriptor(256, 256, 256, dtype=tn.bfloat16, device=cuda)
    assert tn.GemmPlan(descriptor, tn.GemmPreference(arch="sm80")).sku.arch == tn.ArchSku.Sm80


def test_a_bad_descriptor_is_refused():
    with pytest.raises(tn.InvalidArgument, match="Rrr, Rcr"):
        tn.GemmPlan(tn.GemmDescriptor(1, 1, 1, layout="nt"))
    with pytest.raises(tn.Error):
        tn.GemmPlan(tn.GemmDescriptor(-1, 1, 1))


def test_file_errors_name_the_file(tmp_path):
    damaged = tmp_path / "damaged-\udcff.safetensors"
    damaged.write_bytes(b"\xff" * 20)
    with pytest.raises(tn.FormatError, match="damaged-"):
        tn.load(damaged)
    with pytest.raises(tn.InvalidArgument, match="missing"):
        tn.check_writable(tmp_path / "missing" / "model.safetensors")


def test_load_idx(tmp_path):
    (tmp_path / "images.gz").write_bytes(gzip.compress(bytes([0, 0, 8, 1, 0, 0, 0, 2, 7, 255])))
    assert tn.load_idx(tmp_path / "images.gz").tolist() == [7, 255]


@pytest.mark.parametrize(
    ("code", "stored", "dtype"),
    [
        (9, "i1", "int8"),
        (11, ">i2", "int32"),
        (12, ">i4", "int32"),
        (13, ">f4", "float32"),
        (14, ">f8", "float64"),
    ],
)
def test_load_idx_reads_every_type_code(tmp_path, monkeypatch, code, stored, dtype):
    monkeypatch.setenv("HOME", str(tmp_path))
    data = bytes([0, 0, code, 1, 0, 0, 0, 3]) + np.array([-128, 1, 127], stored).tobytes()
    for contents in (data, gzip.compress(data)):
        (tmp_path / "values").write_bytes(contents)
        x = tn.load_idx("~/values")
        assert (x.dtype, x.tolist()) == (dtype, [-128, 1, 127])


def test_stats_count_launches_and_memory():
    x = tn.asarray(np.ones(1000, np.float32))
    tn.reset_stats()
    x + x
    stats = tn.stats()
    assert stats.launches == 1 and stats.peak_bytes - stats.live_bytes >= 4000


def test_devices_and_threads():
    assert tn.registered_devices()[0] == "cpu" and tn.best_device() in tn.registered_devices()
    assert tn.device_reports()[0] == ("cpu", True, tn.describe("cpu"))
    before = tn.get_num_threads()
    tn.set_num_threads(3)
    assert tn.get_num_threads() == 3
    tn.set_num_threads(before)
