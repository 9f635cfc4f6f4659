"""The layers of a diffusion model, each against PyTorch's and all together in a U-Net."""

import random

import pytest
import torch
import torch.nn.functional as F

import tenfuse as tn
from arrays import raises
from reference import assert_close, randn, trials


def on(device, x):
    return x if x is None else tn.from_dlpack(x, device=device)


def twins(build, device):
    """A module in each library, with the same random state. PyTorch's is in float64."""
    theirs = build(torch)
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    ours = tn.nn.skip_init(build, tn).to(device)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs.double()


def assert_same_both_ways(ours, theirs, results, expected, factor=1):
    seeds = [randn(each.shape) for each in expected]
    for found, wanted in zip(results, expected, strict=True):
        assert_close(found, wanted, factor=factor)
    sum((y * on(y.device, seed)).sum() for y, seed in zip(results, seeds, strict=True)).backward()
    sum((y * seed).sum() for y, seed in zip(expected, seeds, strict=True)).backward()
    for (_, found), wanted in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        assert_close(found.grad, wanted.grad, factor=factor)


def unet(library):
    nn, f = library.nn, tn if library is tn else F
    permute = tn.permute_dims if library is tn else torch.permute

    class Block(nn.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            self.first = nn.Sequential(
                nn.GroupNorm(4, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1)
            )
            self.time = nn.Linear(16, outputs)
            self.second = nn.Sequential(
                nn.GroupNorm(4, outputs), nn.SiLU(), nn.Conv2d(outputs, outputs, 3, padding=1)
            )
            self.shortcut = nn.Conv2d(inputs, outputs, 1)

        def forward(self, x, time):
            return self.second(self.first(x) + self.time(time)[:, :, None, None]) + self.shortcut(x)

    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.steps = nn.Sequential(nn.Embedding(10, 16), nn.Linear(16, 32), nn.GLU())
            self.stem, self.outer = nn.Conv2d(3, 8, 3, padding=1), Block(8, 8)
            self.down, self.inner = nn.Conv2d(8, 16, 3, 2, 1), Block(16, 16)
            self.norm = nn.GroupNorm(2, 16)
            self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
            self.up, self.widen = nn.Upsample(scale_factor=2), nn.ConvTranspose2d(32, 8, 4, 2, 1)
            self.last, self.head = Block(16, 8), nn.Conv2d(8, 3, 1)

        def forward(self, x, step):
            time = self.steps(step)
            outer = self.outer(self.stem(x), time)
            inner = self.inner(self.down(outer), time)
            small = f.interpolate(inner, scale_factor=0.5, mode="bilinear")
            tokens = permute(self.norm(small).reshape(*small.shape[:2], -1), (0, 2, 1))
            mixed, _ = self.attention(tokens, tokens, tokens, need_weights=False)
            small = small + permute(mixed, (0, 2, 1)).reshape(small.shape)
            wide = self.widen(library.concat([self.up(small), inner], 1))
            return self.head(self.last(library.concat([wide, outer], 1), time))

    return UNet()


def test_a_unet_loads_its_twins_state_and_agrees_both_ways(device):
    ours, theirs = twins(unet, device)
    x, step = randn([2, 3, 16, 12]), torch.tensor([7, 2])
    mine, wide = on(device, x).requires_grad_(), x.double().requires_grad_()
    assert_same_both_ways(ours, theirs, [ours(mine, on(device, step))], [theirs(wide, step)], 10)
    assert_close(mine.grad, wide.grad, factor=10)


def some_mask(rng, shape):
    """The first key stays visible, since PyTorch may give NaN for a query that has none."""
    hidden = (torch.rand(shape) < 0.3) & (torch.arange(shape[-1]) > 0)
    return rng.choice([None, hidden, randn(shape).masked_fill(hidden, -torch.inf)])


@pytest.mark.filterwarnings("ignore:Support for mismatched")
def test_multihead_attention_with_every_option(device):
    rng = random.Random(1)
    for _ in range(trials(device, 40)):
        flags = ("bias", "add_bias_kv", "add_zero_attn", "batch_first")
        options = {flag: rng.random() < 0.5 for flag in flags}
        kdim, vdim = rng.choice([(12, 12), (12, 12), (5, 7)])
        options |= {"embed_dim": 12, "num_heads": rng.choice([1, 3]), "kdim": kdim, "vdim": vdim}
        ours, theirs = twins(lambda f, options=options: f.nn.MultiheadAttention(**options), device)
        batch, is_self = rng.choice([[], [1], [2]]), kdim == 12 and rng.random() < 0.5
        length, keys = 5, 5 if is_self else 4
        inputs = [
            randn([*batch, count, width] if options["batch_first"] else [count, *batch, width])
            for count, width in [(length, 12), (keys, kdim), (keys, vdim)]
        ]
        each_head = [options["num_heads"] * [*batch, 1][0]] * rng.randint(0, 1)
        masks = {
            "key_padding_mask": some_mask(rng, [*batch, keys]),
            "attn_mask": some_mask(rng, [*each_head, length, keys]),
        }
        flags = {flag: rng.random() < 0.6 for flag in ("need_weights", "average_attn_weights")}
        given = {name: on(device, mask) for name, mask in masks.items()}
        if rng.random() < 0.3:
            given |= {"attn_mask": None, "is_causal": True}
            masks["attn_mask"] = torch.ones(length, keys, dtype=torch.bool).triu(1)
        masks = {
            k: x.double() if x is not None and x.dtype != torch.bool else x
            for k, x in masks.items()
        }
        mine, wide = [on(device, x) for x in inputs], [x.double() for x in inputs]
        if is_self:
            mine, wide = mine[:1] * 3, wide[:1] * 3
        results, expected = ours(*mine, **given, **flags), theirs(*wide, **masks, **flags)
        count = 1 + flags["need_weights"]
        assert results[count:] == expected[count:]
        assert_same_both_ways(ours, theirs, results[:count], expected[:count])


@pytest.mark.parametrize("need_weights", [False, True])
def test_a_query_with_no_key_gives_no_nan(need_weights):
    layer, x = tn.nn.MultiheadAttention(8, 2), tn.randn((3, 2, 8), requires_grad=True)
    y, _ = layer(x, x, x, tn.asarray([[True] * 3, [False] * 3]), need_weights)
    gradient = tn.grad(y.sum(), [x])[0]
    assert not y[:, 0].any() and not gradient[:, 0].any() and gradient[:, 1].all()


def test_instance_norm_tracks_and_then_uses_its_statistics(device):
    ours, theirs = twins(lambda f: f.nn.InstanceNorm2d(3, 1e-3, 0.3, True, True), device)
    for shape, training in [((4, 3, 5, 2), True), ((3, 2, 2), True), ((2, 3, 1, 4), False)]:
        x = randn(shape) * 2 + 1
        results = [ours.train(training)(on(device, x))], [theirs.train(training)(x.double())]
        assert_same_both_ways(ours, theirs, *results)
    for key, expected in theirs.state_dict().items():
        assert_close(ours.state_dict()[key], expected)


@pytest.mark.parametrize("kernel", [2, 3])
def test_a_large_transposed_convolution_passes_through_scratch_in_parts(kernel):
    x, weight = torch.randn(9, 4, 96, 96), torch.randn(4, 32, kernel, kernel)
    found = tn.conv_transpose2d(tn.from_dlpack(x), tn.from_dlpack(weight), stride=2)
    assert_close(found, torch.nn.functional.conv_transpose2d(x.double(), weight.double(), stride=2))


def test_a_transposed_convolution_takes_the_size_of_its_result():
    ours, theirs = twins(lambda f: f.nn.ConvTranspose1d(4, 6, 3, 3, 1, groups=2), "cpu")
    x = randn([2, 4, 5])
    for size in ([13], [2, 6, 15]):
        assert_close(ours(on("cpu", x), size), theirs(x.double(), size))
    raises(tn.InvalidArgument, "ConvTranspose1d", lambda: ours(on("cpu", x), [16]))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("L1Loss", {"reduction": "sum"}),
        ("HuberLoss", {"delta": 0.3}),
        ("SmoothL1Loss", {"beta": 0.4, "reduction": "none"}),
        ("KLDivLoss", {"reduction": "batchmean", "log_target": True}),
        ("NLLLoss", {"ignore_index": 1}),
        ("CosineSimilarity", {"eps": 2.0}),
    ],
)
def test_modules_of_two_tensors(name, options):
    inputs = randn([3, 4]), torch.tensor([1, 3, 0]) if name == "NLLLoss" else randn([3, 4])
    found = getattr(tn.nn, name)(**options)(*(on("cpu", x) for x in inputs))
    assert_close(found, getattr(torch.nn, name)(**options)(*inputs))


def test_weights_start_in_pytorchs_ranges():
    for build in (
        lambda f: f.nn.ConvTranspose2d(96, 200, 3, groups=2),
        lambda f: f.nn.MultiheadAttention(64, 2),
    ):
        for found, expected in zip(build(tn).parameters(), build(torch).parameters(), strict=True):
            assert abs(found).max().item() == pytest.approx(expected.abs().max().item(), rel=0.05)


def test_skip_init_draws_nothing_and_ends_with_its_call():
    generator = tn.default_generator()
    model = tn.nn.skip_init(unet, tn)
    assert generator.advance(0) == 0 and model.norm.weight.tolist() == [1] * 16
    raises(tn.InvalidArgument, "Linear", lambda: tn.nn.skip_init(tn.nn.Linear, -1, 2))
    assert tn.nn.Linear(2, 3).weight.all() and generator.advance(0) == 9
