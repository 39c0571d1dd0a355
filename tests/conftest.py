import os

os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side, and bit-for-bit ones need a fixed count

import pytest

import shuffledet
from tests import toys


@pytest.fixture(scope="session")
def blobs(tmp_path_factory):
    return toys.write_blobs(tmp_path_factory.mktemp("blobs"))


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    return toys.write_model(tmp_path_factory.mktemp("models") / "toy.yaml")


@pytest.fixture(scope="session")
def toy_seg(tmp_path_factory):
    return toys.write_model(tmp_path_factory.mktemp("models") / "toy-seg.yaml", ["Segment", ["nc", 8, 16]])


@pytest.fixture(scope="session")
def trained(tmp_path_factory, toy_seg, blobs):
    """A finished run of a segmenter that has really learnt the blobs."""
    return shuffledet.train(toy_seg, blobs, imgsz=64, epochs=40, out=tmp_path_factory.mktemp("trained"))


@pytest.fixture
def quick(toy, blobs, tmp_path):
    """Settings for a run of eight steps."""
    return {"model": toy, "data": blobs, "imgsz": 64, "epochs": 2, "out": tmp_path / "run"}
