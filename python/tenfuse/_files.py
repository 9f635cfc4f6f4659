"""The file functions whose metadata depends on the format."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tenfuse import _core, gguf
from tenfuse._errors import InvalidArgument

if TYPE_CHECKING:
    from tenfuse._hints import Path, TensorLike

__all__ = ["load_metadata", "save"]


def save(
    path: Path,
    tensors: Mapping[str, TensorLike] | TensorLike,
    metadata: Mapping[str, Any] | None = None,
    *,
    compress: bool = False,
    max_shard_bytes: int = _core._MAX_SHARD_BYTES,
) -> None:
    """Writes the format that the name ends in, and otherwise safetensors.

    The endings are .npz, .npy (one tensor), .gguf and .safetensors.index.json (an index, with
    shards beside it). The metadata of safetensors is strings, that of GGUF has the types of
    `tenfuse.gguf`, and NumPy's formats hold none. Only GGUF holds quantized tensors, and only .npz
    can be compressed. What was there is replaced in one step, once the new is whole and on disk.
    An .npz or GGUF file keeps the dict's order.
    """
    is_gguf = os.fsdecode(path).lower().endswith(".gguf")
    if not is_gguf or not isinstance(tensors, Mapping) or not isinstance(metadata, Mapping):
        return _core._save(path, tensors, metadata, compress, max_shard_bytes)
    if compress or max_shard_bytes != _core._MAX_SHARD_BYTES:
        raise InvalidArgument(f"save: cannot write {path!s}: GGUF is neither compressed nor split")
    return _core._save_gguf(path, [*tensors.items()], [*gguf._to_entries(metadata)])


def load_metadata(path: Path) -> dict[str, Any]:
    """The strings of a safetensors file or a shard index, or the typed values of a GGUF file.

    NumPy's formats have none.
    """
    entries = _core._load_gguf_metadata(path)
    return _core._load_metadata(path) if entries is None else gguf._from_entries(entries)
