"""The convolutional layers against PyTorch's."""

import pytest
import torch

import tenfuse as tn
from reference import as_torch, assert_close, launches, randn


def image_network(nn):
    return nn.Sequential(
        nn.Conv2d(3, 8, (3, 2), padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        nn.Conv2d(8, 8, 3, 1, "same", 2, 8),
        nn.SiLU(),
        nn.BatchNorm2d(8, 1e-3, None, affine=False),
        nn.AvgPool2d(2, 1, 1, count_include_pad=False),
        nn.AdaptiveAvgPool2d((2, 3)),
        nn.Flatten(),
        nn.BatchNorm1d(48, track_running_stats=False),
        nn.Linear(48, 4),
    )


def sequence_network(nn):
    layers = [nn.Conv1d(4, 6, 3, 2, groups=2), nn.Tanh(), nn.BatchNorm1d(6, momentum=0.3)]
    return nn.Sequential(*layers, nn.Flatten(0, 1))


def loaded(ours, theirs):
    ours.load_state_dict({key: tn.from_dlpack(x) for key, x in theirs.state_dict().items()})
    return ours


@pytest.mark.parametrize(
    ("network", "shape"), [(image_network, [8, 3, 9, 8]), (sequence_network, [3, 4, 11])]
)
def test_training_then_eval_follows_pytorch(device, network, shape):
    theirs = network(torch.nn)
    ours = loaded(network(tn.nn), theirs).to(device)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert [key for key, _ in ours.named_buffers()] == [key for key, _ in theirs.named_buffers()]
    for _ in range(3):
        x = randn(shape)
        for library, model, given in (
            (tn, ours, tn.from_dlpack(x, device=device)),
            (torch, theirs, x),
        ):
            model.zero_grad()
            library.sin(model(given)).mean().backward()
            library.optim.SGD(model.parameters(), lr=0.05).step()
    for key, expected in theirs.state_dict().items():
        assert_close(ours.state_dict()[key], expected, factor=10)
    assert_close(ours.eval()(tn.from_dlpack(x, device=device)), theirs.eval()(x), factor=30)


def test_parameters_start_as_in_pytorch():
    layer = tn.nn.Conv2d(32, 64, (2, 3), groups=2)
    for parameter in layer.parameters():
        assert 0.9 < as_torch(parameter).abs().max() * (16 * 6) ** 0.5 <= 1
    for key, expected in torch.nn.BatchNorm2d(3).state_dict().items():
        assert torch.equal(as_torch(tn.nn.BatchNorm2d(3).state_dict()[key]), expected)


@pytest.mark.parametrize(
    "layer", [tn.nn.Conv2d(4, 4, 3), tn.nn.Conv2d(4, 4, 1), tn.nn.BatchNorm2d(4)], ids=repr
)
def test_a_following_activation_takes_no_kernel(layer):
    x, both = tn.randn((2, 4, 5, 5)), tn.nn.Sequential(layer, tn.nn.GELU())
    assert launches(lambda: both(x)) == launches(lambda: layer(x))
    assert_close(both(x), tn.gelu(layer(x)))


def test_a_narrower_input_leaves_the_master_weights(device):
    model = tn.nn.Sequential(tn.nn.Conv2d(3, 4, 3), tn.nn.BatchNorm2d(4)).to(device)
    x = tn.randn((2, 3, 6, 6), device=device).astype("bfloat16")
    y = model(x)
    tn.sum(y * y * y).backward()
    assert y.dtype == "bfloat16" and {each.grad.dtype for each in model.parameters()} == {"float32"}
    assert_close(y, model(x.astype("float32")))


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("kind", ["Conv1d", "ConvTranspose1d"])
def test_a_folded_norm_gives_the_same_result(device, kind, affine):
    def pair(nn):
        conv = getattr(nn, kind)(4, 6, 3, 2, 1, groups=2, bias=affine)
        return nn.Sequential(conv, nn.BatchNorm1d(6, affine=affine))

    theirs, x = pair(torch.nn).eval(), randn([2, 4, 9])
    for tensor in list(theirs[1].state_dict().values())[:-1]:
        tensor.uniform_(0.5, 2)
    conv, norm = loaded(pair(tn.nn), theirs).to(device).children()
    with pytest.raises(tn.InvalidArgument, match="eval mode"):
        tn.nn.fuse_conv_bn_eval(conv, norm)
    fused = tn.nn.fuse_conv_bn_eval(conv, norm.eval())
    assert_close(fused(tn.from_dlpack(x, device=device)), theirs(x))
    assert_close(conv.weight, theirs[0].weight)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tn.nn.Conv2d(3, 4, 3, groups=2), tn.InvalidArgument, "Conv2d: .* groups is 2"),
        (lambda: tn.nn.Conv1d(3, 4, (3, 3)), tn.InvalidArgument, "Conv1d: kernel_size is"),
        (lambda: tn.nn.Conv2d(3, 4, 3, dtype="int8"), tn.DTypeMismatch, "Conv2d: the dtype"),
        (lambda: tn.nn.BatchNorm2d(3)(tn.ones((2, 3, 4))), tn.ShapeMismatch, "BatchNorm2d: the"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
