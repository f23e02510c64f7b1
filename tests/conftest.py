import pytest
import torch
from hypothesis import settings

from helpers import trained, write_animals

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def animals(tmp_path_factory):
    return write_animals(tmp_path_factory.mktemp("animals") / "data")


@pytest.fixture(scope="session")
def warm_start(animals):
    return trained(animals, animals.parent / "xe", "meshed_transformer_tiny", 160)


@pytest.fixture(scope="session")
def gru(animals):
    return trained(animals, animals.parent / "gru", "gru_captioner_tiny", 160)
