"""What attention promises beyond its values: accuracy, the same bits, no recompile, memory."""

import contextlib
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import tenfuse as tn
from attention_reference import causal, operands
from conftest import FULL
from reference import as_torch, randn
from test_attention import expected_gradients, need, on, usual, with_gradients

FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


def slow_in_software(device, unless=False):
    if device == "webgpu" and "(software)" in tn.describe(device) and not (unless or FULL):
        pytest.skip("slow on a software driver: set TENFUSE_TEST_FULL=1")


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_errors_are_at_most_twice_those_of_pytorchs_fused_kernel(dtype, is_causal, device):
    need(device, dtype)
    slow_in_software(device, unless=is_causal and dtype == "float32")
    home = "cuda" if device == "cuda" and torch.cuda.is_available() else "cpu"
    length = 1500 if device == "cuda" else 300
    values = operands(dtype, 1, 2, 2, length, length, 64)
    seed = randn(values[0].shape, dtype)
    leaves = [x.detach().to(home).requires_grad_() for x in values]
    with sdpa_kernel(FUSED):
        y = F.scaled_dot_product_attention(*leaves, is_causal=is_causal)
    theirs = [y.detach(), *torch.autograd.grad(y, leaves, seed.to(home))]
    ours = with_gradients(
        lambda *x: tn.scaled_dot_product_attention(*x, is_causal=is_causal), values, seed, device
    )
    exact = expected_gradients(values, seed, None, causal if is_causal else None)
    for our, their, answer in zip(ours, theirs, exact, strict=True):
        assert (our - answer).norm() <= 2 * (their.cpu() - answer).norm()


def both_passes(kind, device):
    """A function that gives the bits of a result and its gradients, on the same inputs."""
    dtype, width = usual(device)
    keys = 2500 if device == "cuda" else 300
    queries = 1 if kind == "decoding" else keys
    values = [*operands(dtype, 2, 4, 2, queries, keys, width), randn([4, 2 * keys])]
    seed = randn(values[0].shape, dtype)

    def call(query, key, value, table):
        biased = (lambda s, b, h, q, k: s + table[h, q - k]) if kind == "table" else None
        mask_mod = None if kind == "decoding" else causal
        return tn.fused_attention(query, key, value, biased, mask_mod, enable_gqa=True)

    if kind == "table":
        return lambda: with_gradients(call, values, seed, device)
    return lambda: with_gradients(lambda *x: call(*x, None), values[:3], seed, device)


def assert_same_bits(first, second):
    assert all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


@contextlib.contextmanager
def busy_gpu():
    """Another stream runs GEMMs of uneven sizes meanwhile."""
    done = threading.Event()

    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
            while not done.is_set():
                for rows in (128, 4096, 700) * 4:
                    x[:rows] @ x
                torch.cuda.current_stream().synchronize()

    thread = threading.Thread(target=work)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


KINDS = ["causal", "table", "decoding"]


@pytest.mark.parametrize("kind", KINDS)
def test_every_run_has_the_same_bits(kind, device):
    slow_in_software(device)
    run = both_passes(kind, device)
    first = run()
    for _ in range(100 if FULL else 3):
        assert_same_bits(run(), first)


@pytest.mark.parametrize("kind", KINDS)
def test_a_busy_gpu_gives_the_same_bits(kind, cuda):
    run = both_passes(kind, cuda)
    first = run()
    with busy_gpu():
        for _ in range(100 if FULL else 10):
            assert_same_bits(run(), first)


@pytest.mark.parametrize("kind", KINDS)
def test_any_number_of_threads_gives_the_same_bits(kind):
    run, before = both_passes(kind, "cpu"), tn.get_num_threads()
    first = run()
    try:
        for count in (1, 3, 7):
            tn.set_num_threads(count)
            assert_same_bits(run(), first)
    finally:
        tn.set_num_threads(before)


def test_a_new_length_number_or_tensor_compiles_no_attention_kernel(device):
    if device == "cpu":
        pytest.skip("the CPU has no compiler")
    dtype, width = usual(device)

    def compiles(batch, queries, keys, cap, window):
        slopes, ids = on(device, randn([2]), torch.arange(max(queries, keys)) // 77)
        values = operands(dtype, batch, 2, 2, queries, keys, width)

        def score_mod(s, b, h, q, k):
            return cap * tn.tanh(s / cap) + slopes[h] * (k - q)

        def mask_mod(b, h, q, k):
            return (q - k < window) & (ids[q] == ids[k])

        # Ordinary maps and reductions find the blocks, and a length may need another variant.
        blocks = tn.create_block_mask(mask_mod, None, None, queries, keys, device)
        before = tn.stats().compiles
        seed = randn(values[0].shape, dtype)
        with_gradients(lambda *x: tn.fused_attention(*x, score_mod, blocks), values, seed, device)
        return tn.stats().compiles - before

    compiles(2, 200, 200, 30.0, 50)
    for arguments in [(2, 256, 256, 5.5, 7), (3, 131, 333, 1.0, 1), (2, 300, 140, 2.0, 1000)]:
        assert compiles(*arguments) == 0


@pytest.mark.parametrize("where", ["score", "mask"])
@pytest.mark.parametrize(
    "index, is_bad",
    [
        (lambda q, k: k + 1, True),
        (lambda q, k: q - k - 41, True),
        (lambda q, k: q * k, True),
        # Out of range only behind the causal mask.
        (lambda q, k: 39 + k - q, False),
    ],
)
def test_an_index_out_of_range_is_an_error_where_it_is_not_masked(index, is_bad, where, device):
    slow_in_software(device, unless=where == "score")
    dtype, width = usual(device)
    tensors = on(device, *operands(dtype, 1, 1, 1, 40, 40, width))
    zeros = tn.zeros(40, device=device)
    functions = {
        "score": (lambda s, b, h, q, k: s + zeros[index(q, k)], causal),
        "mask": (None, lambda b, h, q, k: (q >= k) & (zeros[index(q, k)] == 0)),
    }
    with pytest.raises(tn.IndexOutOfRange) if is_bad else contextlib.nullcontext():
        found = as_torch(tn.fused_attention(*tensors, *functions[where]))
    if not is_bad:
        torch.testing.assert_close(found, as_torch(tn.fused_attention(*tensors, None, causal)))


def test_a_block_mask_knows_when_it_is_stale(device):
    dtype, width = usual(device)
    tensors = on(device, *operands(dtype, 1, 1, 1, 40, 40, width))
    ids = tn.zeros(40, dtype="int64", device=device)
    blocks = tn.create_block_mask(lambda b, h, q, k: ids[q] == ids[k], None, None, 40, 40, device)
    ids[20:] = 1
    with pytest.raises(tn.InvalidArgument, match="changed in place"):
        tn.fused_attention(*tensors, None, blocks)


def test_memory_grows_with_the_length(device):
    slow_in_software(device)
    dtype, width = usual(device)

    def peak(length):
        leaves = [
            x.requires_grad_() for x in on(device, *operands(dtype, 1, 1, 1, length, length, width))
        ]
        tn.reset_stats()
        before = tn.stats().live_bytes
        tn.grad(tn.scaled_dot_product_attention(*leaves, is_causal=True).sum(), leaves)
        tn.synchronize(device)
        return tn.stats().peak_bytes - before

    length = 32768 if device == "cuda" else 1024
    assert peak(4 * length) < 4.5 * peak(length)
