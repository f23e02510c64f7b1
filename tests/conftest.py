import pytest
import torch
from hypothesis import settings

from helpers import train, write_animals

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def animals(tmp_path_factory):
    return write_animals(tmp_path_factory.mktemp("animals") / "data")


def _trained(data, arch):
    result = train(data, data.parent / arch, "--lr", "5e-3", "--max-update", "160", arch=arch)
    result.checkpoint = data.parent / arch / "checkpoint_last.pt"
    return result


@pytest.fixture(scope="session")
def warm_start(animals):
    return _trained(animals, "meshed_transformer_tiny")


@pytest.fixture(scope="session")
def gru(animals):
    return _trained(animals, "gru_captioner_tiny")
