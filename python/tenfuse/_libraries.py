"""Finds the libraries that tenfuse opens at run time, without importing their packages."""

import importlib.util
import os

from tenfuse import _core

PACKAGE = os.path.dirname(_core.__file__)

# NVIDIA's wheels, which PyTorch's depend on, for CUDA 13 and 12; then a PyTorch that has its own.
_NVRTC_PLACES = (("nvidia", "cu13/lib"), ("nvidia", "cuda_nvrtc/lib"), ("torch", "lib"))


def _package_folders(name: str) -> list[str]:
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # Something that is no real module stands in `sys.modules`.
        return []
    return list(spec.submodule_search_locations or ()) if spec else []


def _has_nvrtc(folder: str) -> bool:
    return os.path.isdir(folder) and any(name.startswith("libnvrtc") for name in os.listdir(folder))


def directories() -> list[str]:
    """The folders of installed Python packages that hold NVRTC, the best first."""
    folders = [
        os.path.join(root, folder)
        for package, folder in _NVRTC_PLACES
        for root in _package_folders(package)
    ]
    return [folder for folder in folders if _has_nvrtc(folder)]
