"""Tiny loaded models, as fixtures."""

import pytest

from hookline.models import load_model
from tests import tiny


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    return load_model(tiny.gpt2(tmp_path_factory.mktemp("gpt2")), device="cpu")


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return load_model(tiny.bert(tmp_path_factory.mktemp("bert")), device="cpu")


@pytest.fixture(scope="session")
def dinov2(tmp_path_factory):
    return load_model(tiny.dinov2(tmp_path_factory.mktemp("dinov2"), registers=2), device="cpu")
