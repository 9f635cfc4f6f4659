import pytest

from command import TEST_IMAGES, TEST_LABELS, TRAIN_IMAGES, TRAIN_LABELS, examples, idx


@pytest.fixture
def data(tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    arrays = (*examples(1000, seed=1), *examples(300, seed=2))
    for name, array in zip(
        (TRAIN_IMAGES, TRAIN_LABELS, TEST_IMAGES, TEST_LABELS), arrays, strict=True
    ):
        (folder / name).write_bytes(idx(array))
    return folder


@pytest.fixture
def model(tmp_path):
    return tmp_path / "model.safetensors"
