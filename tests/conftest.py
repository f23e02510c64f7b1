import pytest
import torch
from hypothesis import settings

import osct_plugin.register  # noqa: F401
from helpers import trained, write_animals
from osct_plugin.cli.main import main
from programs import command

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


@pytest.fixture(scope="session")
def arpa(animals):
    main(["estimate-lm", str(animals), "--out", str(animals.parent / "model.arpa")])
    return animals.parent / "model.arpa"


@pytest.fixture(scope="session")
def neural_lm(animals):
    flags = "--user-dir osct_plugin --task caption_lm --arch lstm_lm --decoder-embed-dim 16"
    flags += " --decoder-hidden-size 16 --decoder-out-embed-dim 16 --optimizer adam --lr 0.02 --batch-size 20"
    command(
        "fairseq-train",
        animals,
        *flags.split(),
        "--max-epoch",
        2,
        "--num-workers",
        0,
        "--save-dir",
        animals.parent / "lm",
    )
    return animals.parent / "lm/checkpoint_last.pt"
