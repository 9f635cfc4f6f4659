"""Optimizers, schedules and gradient clipping against PyTorch's, and resuming from a file."""

import copy
import math
import pickle

import pytest
import torch

import tenfuse as tn
from reference import as_torch, assert_close, launches

SHAPES = [(5, 7), (7,), (), (2, 0), (2, 3, 4)]


def parameters_and_twins(device="cpu", dtype="float32"):
    ours = [tn.randn(shape, dtype=dtype).to(device).requires_grad_() for shape in SHAPES]
    return ours, [as_torch(each.detach()).double().clone().requires_grad_() for each in ours]


def set_gradients(ours, theirs, scale=1.0):
    for parameter, twin in zip(ours, theirs, strict=True):
        parameter.grad = (
            (tn.randn(parameter.shape) * scale).astype(parameter.dtype).to(parameter.device)
        )
        twin.grad = as_torch(parameter.grad).double().clone()


def bits(tensors):
    return [each.tobytes() for each in tensors]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.8, "dampening": 0.3, "maximize": True}),
        ("Adam", {}),
        ("Adam", {"betas": (0.5, 0.7), "eps": 0.1, "amsgrad": True, "maximize": True}),
        ("Adam", {"decoupled_weight_decay": True}),
        ("AdamW", {"betas": (0.8, 0.6), "amsgrad": True, "maximize": True}),
        ("RMSprop", {}),
        (
            "RMSprop",
            {"alpha": 0.8, "eps": 0.1, "momentum": 0.7, "centered": True, "maximize": True},
        ),
    ],
)
def test_steps_with_groups_follow_pytorch(name, options, device):
    def optimizer_of(library, p):
        groups = [{"params": p[:1]}, {"params": p[1:], "weight_decay": 0, "lr": 0.02}]
        return getattr(library.optim, name)(groups, lr=0.05, weight_decay=0.2, **options)

    ours, theirs = parameters_and_twins(device)
    optimizer, peer = optimizer_of(tn, ours), optimizer_of(torch, theirs)
    for step in range(6):
        set_gradients(ours, theirs, scale=2.0**-step)
        optimizer.param_groups[1]["lr"] = peer.param_groups[1]["lr"] = 0.02 / (1 + step)
        assert launches(optimizer.step) <= len(ours)
        peer.step()
    for parameter, twin in zip(ours, theirs, strict=True):
        assert_close(parameter, twin)
    state = optimizer.state_dict()
    for key, moment in peer.state[theirs[0]].items():
        if key != "step":
            assert_close(state[f"state.0.{key}"], moment)


def test_a_group_is_checked_as_a_whole():
    (first, second, *_), _ = parameters_and_twins()
    optimizer = tn.optim.Adam([first])
    for group, cause in [
        ({"params": [second, first]}, "listed twice"),
        ({"params": second, "momentum": 0.9}, 'no setting "momentum"'),
        ({"params": second, "eps": -1}, "eps"),
    ]:
        with pytest.raises(tn.InvalidArgument, match=cause):
            optimizer.add_param_group(group)
    with pytest.raises(tn.InvalidArgument, match="eps"):
        optimizer.param_groups[0]["eps"] = -1
    with pytest.raises(tn.InvalidArgument, match='no setting "weightdecay"'):
        optimizer.param_groups[0]["weightdecay"] = 1
    assert optimizer.param_groups[0]["eps"] == 1e-8
    optimizer.add_param_group({"params": second})
    assert len(optimizer.param_groups) == len(optimizer.parameters()) == 2


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("SGD", {"weight_decay": 0.3, "dampening": 0.4, "momentum": 0.8}),
        ("AdamW", {"weight_decay": 0.5, "betas": (0.0, 0.6), "eps": 0.01, "lr_scale": 2}),
        ("RMSprop", {"weight_decay": 0.2, "alpha": 0.5, "maximize": True}),
    ],
)
def test_groups_can_be_changed_as_in_pytorch(name, changes, device):
    ours, theirs = parameters_and_twins(device)
    optimizers = [
        getattr(library.optim, name)([{"params": p[:2]}, {"params": p[2], "lr": 0.2}], lr=0.1)
        for library, p in ((tn, ours), (torch, theirs))
    ]
    for step in range(6):
        set_gradients(ours, theirs)
        for optimizer, p in zip(optimizers, (ours, theirs), strict=True):
            first, second = optimizer.param_groups
            if step == 2:
                first.update(changes)
            if step == 3:
                first["params"].append(p[4])
            if step == 4:
                second["params"] += [first["params"].pop(0)]
            optimizer.step()
    for parameter, twin in zip(ours, theirs, strict=True):
        assert_close(parameter, twin)
    assert changes.items() <= optimizers[0].param_groups[0].items()


def test_an_edit_within_the_betas_is_refused_rather_than_ignored():
    (group,) = tn.optim.Adam([tn.ones(1, requires_grad=True)], betas=[0.8, 0.9]).param_groups
    with pytest.raises(TypeError):
        group["betas"][0] = 0.5
    group["betas"] = [0.5, 0.9]
    assert group["betas"] == (0.5, 0.9)


def test_a_group_may_be_appended_but_not_removed():
    first, second = (tn.ones(1, requires_grad=True) for _ in range(2))
    optimizer = tn.optim.SGD([first], lr=0.5)
    optimizer.param_groups.append({"params": [second], "lr": 0.25})
    (first + second).backward()
    optimizer.step()
    assert (first.item(), second.item()) == (0.5, 0.75)
    del optimizer.param_groups[0]
    with pytest.raises(tn.InvalidArgument, match="removed"):
        optimizer.step()


def test_the_state_brings_the_settings_back(tmp_path):
    ours, theirs = parameters_and_twins()
    options = {"lr": 0.1, "betas": (0.5, 0.9), "weight_decay": 0.5, "amsgrad": True}
    optimizer, peer = tn.optim.AdamW(ours, **options), torch.optim.AdamW(theirs, **options)
    for _ in range(3):
        set_gradients(ours, theirs)
        optimizer.step()
        peer.step()
        tn.save(tmp_path / "state.safetensors", optimizer.state_dict())
        optimizer = tn.optim.AdamW(ours)
        optimizer.load_state_dict(tn.load(tmp_path / "state.safetensors"))
    assert options.items() <= optimizer.param_groups[0].items()
    assert_close(ours[0], theirs[0])


@pytest.mark.parametrize("name", ["Adam", "SGD"])
def test_a_skipped_step_does_not_count(name, device):
    ours, theirs = parameters_and_twins(device)
    options = {"lr": 0.1} | ({"momentum": 0.9, "dampening": 0.5} if name == "SGD" else {})
    optimizer = getattr(tn.optim, name)(ours, **options)
    peer = getattr(torch.optim, name)(theirs, **options)
    set_gradients(ours, theirs)
    condition = tn.asarray(False, device=device)
    graph = tn.capture(lambda: optimizer.step_if(condition), device)
    for holds in (False, False, True, False, True):
        condition[...] = holds
        graph.replay()
        if holds:
            peer.step()
        assert_close(ours[0], theirs[0])
    assert optimizer.state_dict()["state.0.step"].item() == 2


def test_a_frozen_parameter_costs_no_state_until_it_trains():
    layer = tn.nn.Linear(100, 100).requires_grad_(False)
    before = tn.stats().live_bytes
    optimizer = tn.optim.Adam(layer.parameters(), lr=0.5)
    assert tn.stats().live_bytes <= before + 16  # The two counts of steps.
    start = layer.bias.tolist()
    layer.requires_grad_()(tn.ones(100)).sum().backward()
    optimizer.step()
    layer.to("float64")
    optimizer.step()
    assert layer.bias.tolist() == pytest.approx([value - 1 for value in start], abs=1e-5)


def test_a_step_whose_condition_fails_changes_nothing(device):
    ours, theirs = parameters_and_twins(device)
    optimizer, peer = (
        tn.optim.RMSprop(ours, momentum=0.5),
        torch.optim.RMSprop(theirs, momentum=0.5),
    )
    set_gradients(ours, theirs, scale=math.nan)
    optimizer.step_if(tn.asarray(False))
    set_gradients(ours, theirs)
    optimizer.step_if(tn.asarray(True, device=device))
    peer.step()
    assert_close(ours[0], theirs[0])
    with pytest.raises(tn.DTypeMismatch, match="bool"):
        optimizer.step_if(tn.ones(()))


def warm_up_and_cosine(schedules, optimizer):
    parts = [
        schedules.LinearLR(optimizer, 0.1, total_iters=3),
        schedules.CosineAnnealingLR(optimizer, 6, eta_min=0.01),
    ]
    return schedules.SequentialLR(optimizer, parts, [3])


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.parametrize(
    "make",
    [
        lambda schedules, optimizer: schedules.LinearLR(optimizer),
        lambda schedules, optimizer: schedules.CosineAnnealingLR(optimizer, T_max=7),
        lambda schedules, optimizer: schedules.LambdaLR(optimizer, lambda step: 0.9**step),
        lambda schedules, optimizer: schedules.LambdaLR(
            optimizer, [lambda step: 1 / (1 + step), lambda step: 0.5]
        ),
        warm_up_and_cosine,
    ],
)
def test_schedules_follow_pytorch(make):
    def rates(library, p):
        optimizer = library.optim.SGD([{"params": p[0]}, {"params": p[1], "lr": 0.3}], lr=0.1)
        schedule = make(library.optim.lr_scheduler, optimizer)
        for _ in range(12):
            assert schedule.get_last_lr() == [group["lr"] for group in optimizer.param_groups]
            yield from schedule.get_last_lr()
            optimizer.step()
            schedule.step()

    ours, theirs = parameters_and_twins()
    assert list(rates(tn, ours)) == pytest.approx(list(rates(torch, theirs)), abs=1e-15)


@pytest.mark.parametrize("set_at", [None, 0, 3])
@pytest.mark.parametrize("chained", [False, True])
def test_schedules_go_on_from_the_present_rate(set_at, chained):
    def rates(library):
        optimizer = library.optim.SGD([library.ones(1, requires_grad=True)], lr=1)
        kinds = library.optim.lr_scheduler
        schedules = [kinds.LinearLR(optimizer, 0.1, total_iters=4)] if chained else []
        schedules.append(kinds.CosineAnnealingLR(optimizer, 10))
        for step in range(25):
            if step == set_at:
                optimizer.param_groups[0]["lr"] = 0.1
            optimizer.step()
            for schedule in schedules:
                schedule.step()
            yield optimizer.param_groups[0]["lr"]

    assert list(rates(tn)) == pytest.approx(list(rates(torch)), abs=1e-13)


def test_a_warm_up_may_start_from_zero():
    optimizer = tn.optim.SGD([tn.ones(1)], lr=2)
    schedule = tn.optim.lr_scheduler.LinearLR(optimizer, 0, total_iters=4)
    for expected in (0, 0.5, 1, 1.5, 2, 2):
        assert optimizer.lr == pytest.approx(expected)
        schedule.step()


def test_chained_schedules_resume():
    def make():
        optimizer, kinds = tn.optim.SGD([tn.ones(1)], lr=1), tn.optim.lr_scheduler
        return optimizer, kinds.LinearLR(optimizer), kinds.CosineAnnealingLR(optimizer, 9)

    first, second = make(), make()
    for part in first * 2:
        part.step()
    for part, other in zip(first, second, strict=True):
        other.load_state_dict(part.state_dict())
    for part in first + second:
        part.step()
    assert first[0].lr == second[0].lr == pytest.approx((1 / 3 + 2 / 3 * 3 / 5) * 0.75)


def test_a_bad_schedule_is_refused():
    schedules = tn.optim.lr_scheduler
    optimizer, other = (tn.optim.SGD([tn.ones(1)], lr=1) for _ in range(2))
    for make, cause in [
        (lambda: schedules.CosineAnnealingLR(optimizer, 0), "T_max"),
        (lambda: schedules.LambdaLR(optimizer, lambda step: -1), "rate is -1"),
        (lambda: schedules.LambdaLR(optimizer, [abs, abs]), "2 functions for 1 groups"),
        (lambda: schedules.SequentialLR(optimizer, [], []), "milestone"),
        (lambda: schedules.SequentialLR(optimizer, [schedules.LinearLR(other)], []), "another"),
    ]:
        with pytest.raises(tn.InvalidArgument, match=cause):
            make()
    assert optimizer.lr == 1


@pytest.mark.parametrize("norm_type", [2, 1, 2.5, math.inf])
@pytest.mark.parametrize("max_norm", [0.5, 1000])
def test_clipping_by_norm_follows_pytorch(device, norm_type, max_norm):
    ours, theirs = parameters_and_twins(device)
    set_gradients(ours, theirs)
    ours[0].grad = ours[0].grad.T.contiguous().T
    ours[1].grad = theirs[1].grad = None
    filled = [twin for twin in theirs if twin.numel()]
    expected = torch.nn.utils.clip_grad_norm_(filled, max_norm, norm_type)
    assert_close(tn.nn.clip_grad_norm_(ours, max_norm, norm_type), expected)
    for index in (0, 2, 4):
        assert_close(ours[index].grad, theirs[index].grad)


def test_a_half_precision_norm_is_taken_in_float32(device):
    x = tn.full((300, 300), 1000.0, dtype="float16", device=device)
    assert tn.nn.get_total_norm(x).item() == pytest.approx(300_000)
    assert tn.nn.get_total_norm([]).item() == 0
    assert math.isnan(tn.nn.get_total_norm([x, x * math.nan], math.inf).item())
    with pytest.raises(tn.InvalidArgument, match="norm_type"):
        tn.nn.get_total_norm(x, 0)


def test_clipping_by_value_follows_pytorch(device):
    ours, theirs = parameters_and_twins(device)
    set_gradients(ours, theirs)
    tn.nn.clip_grad_value_(ours, 0.5)
    torch.nn.utils.clip_grad_value_(theirs, 0.5)
    for parameter, twin in zip(ours, theirs, strict=True):
        assert_close(parameter.grad, twin.grad)
    with pytest.raises(tn.InvalidArgument, match="clip_value"):
        tn.nn.clip_grad_value_(ours, -1)


class Run:
    """A model that trains on random batches, with all that a checkpoint has to hold."""

    def __init__(self, name, device, seed):
        self.generator, self.device = tn.Generator(seed), device
        self.model = tn.nn.Linear(4, 3, device=device, generator=self.generator)
        options = {"amsgrad": True} if "Adam" in name else {"momentum": 0.9}
        self.optimizer = getattr(tn.optim, name)(self.model.parameters(), lr=0.1, **options)
        self.schedule = warm_up_and_cosine(tn.optim.lr_scheduler, self.optimizer)
        self.parts = {"model": self.model, "optimizer": self.optimizer, "schedule": self.schedule}

    def step(self):
        self.optimizer.zero_grad()
        x = tn.randn((8, 4), device=self.device, generator=self.generator)
        (self.model(x) ** 2).sum().backward()
        tn.nn.clip_grad_norm_(self.model.parameters(), 1)
        self.optimizer.step()
        self.schedule.step()

    def after(self, steps):
        for _ in range(steps):
            self.step()
        return bits(self.model.parameters())


@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop"])
@pytest.mark.parametrize("steps", [0, 4])
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(name, steps, device, tmp_path):
    first, second = Run(name, device, seed=2**63 + 5), Run(name, device, seed=2)
    first.after(steps)
    second.after(1)
    for key, part in first.parts.items():
        tn.save(tmp_path / f"{key}.safetensors", part.state_dict())
        second.parts[key].load_state_dict(tn.load(tmp_path / f"{key}.safetensors"))
    tn.set_rng_state(tn.get_rng_state(first.generator), second.generator)
    assert second.after(4) == first.after(4)


@pytest.mark.parametrize("twin_of", [copy.deepcopy, lambda run: pickle.loads(pickle.dumps(run))])
def test_a_copied_run_goes_on_by_itself(twin_of, device):
    run = Run("AdamW", device, seed=1)
    run.optimizer.param_groups[0]["eps"] = 0.1
    run.after(2)
    twin = twin_of(run)
    assert run.after(4) == twin.after(4)


def test_a_bad_optimizer_state_is_named_and_changes_nothing():
    run, untouched, other = (Run("AdamW", "cpu", seed) for seed in (1, 1, 2))
    assert run.after(1) == untouched.after(1) != other.after(2)
    state = other.optimizer.state_dict()
    for bad, cause in [
        (state | {"state.1.exp_avg": tn.ones(2)}, r'"state.1.exp_avg" is \[2\]'),
        (state | {"state.2.step": tn.asarray(1)}, 'no key "state.2.step"'),
        (state | {"state.0.step": tn.asarray(-1)}, "state.0.step is -1"),
        ({key: value for key, value in state.items() if "max_" not in key}, "max_exp_avg_sq"),
    ]:
        with pytest.raises(tn.Error, match=cause):
            run.optimizer.load_state_dict(bad)
    assert run.after(2) == untouched.after(2)


def test_a_captured_step_clips_and_follows_its_schedule(device):
    captured, called = Run("Adam", device, 1), Run("Adam", device, 1)
    graph = tn.capture(captured.step, device)
    for _ in range(5):
        graph.replay()
    assert bits(captured.model.parameters()) == called.after(6)


def test_a_cuda_graph_follows_the_weight_decay_and_refuses_other_changes(cuda):
    captured, called = Run("AdamW", cuda, 1), Run("AdamW", cuda, 1)
    graph = tn.capture(captured.step, cuda)
    called.after(1)
    for run in (captured, called):
        run.optimizer.param_groups[0]["weight_decay"] = 0.5
    graph.replay()
    assert bits(captured.model.parameters()) == called.after(1)
    captured.optimizer.param_groups[0]["eps"] = 0.1
    with pytest.raises(tn.InvalidArgument, match="capture the step again"):
        graph.replay()


def test_pytorchs_graph_takes_true_steps(cuda):
    ours, theirs = parameters_and_twins(cuda)
    optimizer, peer = tn.optim.AdamW(ours, lr=0.1), torch.optim.AdamW(theirs, lr=0.1)
    set_gradients(ours, theirs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), tn.stream(torch.cuda.current_stream()):
        optimizer.step()
    for lr in (0.1, 0.1, 0.02, 0.5):
        optimizer.lr = peer.param_groups[0]["lr"] = lr
        graph.replay()
        peer.step()
    for parameter, twin in zip(ours, theirs, strict=True):
        assert_close(parameter, twin)
    assert optimizer.state_dict()["state.0.step"].item() == 4
