"""The loop of generation, one token after another, for any model."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import tenfuse as tn
from tenfuse import Tensor


def token_by_token(
    after: Callable[[Tensor], Tensor],
    prompts: Tensor,
    count: int,
    fix_shapes: Callable[[], None],
    captured: bool | None,
) -> Iterator[list[int]]:
    """`count` tokens for each prompt, at least one. `after` takes in ids, and gives the next.

    If `captured`, as it is by default on CUDA, every step after the first replays one graph.
    `fix_shapes` is called once before that is captured.
    """
    if captured is None:
        captured = prompts.device.startswith("cuda")
    tokens = after(prompts)

    def step() -> None:
        tn.assign(tokens, after(tokens))

    graph = None
    yield tokens[:, 0].tolist()
    for _ in range(count - 1):
        if graph is not None:
            graph.replay()
        elif captured:
            fix_shapes()
            graph = tn.capture(step, prompts.device)
        else:
            step()
        yield tokens[:, 0].tolist()
