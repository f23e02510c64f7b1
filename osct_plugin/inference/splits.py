"""A checkpoint's texts for one split of a DATA folder, in the format of `fairseq-generate`."""

from pathlib import Path

import torch

from osct_plugin.data.features import FeatureFile
from osct_plugin.data.folder import FEATURES, DataFolder
from osct_plugin.files import write_text
from osct_plugin.inference.decoding import Decoder
from osct_plugin.tasks.dataset import CaptionDataset
from osct_plugin.tasks.generation import DEFAULT_BEAM

BATCH_SIZE, PRETRAINED_BATCH_SIZE = 100, 16


def footer(split: str) -> str:
    return f"Generate {split} with beam={DEFAULT_BEAM}: as osct caption decodes\n"


def write_split_texts(
    checkpoint: Path, data: DataFolder, split: str, out: Path, untuned: bool = False
) -> None:
    """Decode as `osct caption` does by default, from the stored features. `untuned` leaves out an adapter."""
    decoder, images = Decoder(checkpoint), data.examples(split)
    if untuned:
        decoder.model.decoder.forget_adapter()
    with data.reading(FEATURES) as path:
        features = FeatureFile(path)
    data.check_features(features, images)
    dataset = CaptionDataset(split, images, features, decoder.vocabulary, decoder.max_length)
    lines = []
    for rows in torch.arange(len(images)).split(
        PRETRAINED_BATCH_SIZE if decoder.model.decoder.is_frozen else BATCH_SIZE
    ):
        batch = dataset.collater([dataset[row] for row in rows.tolist()])
        for row, (best, *_) in zip(rows.tolist(), decoder.search(batch["net_input"]), strict=True):
            # As in fairseq's own output, the reference shows later which data the texts were for.
            lines += [f"T-{row}\t{' '.join(text.split())}\n" for text in images[row].references[:1]]
            lines.append(
                f"H-{row}\t{float(best['score']):.4f}\t{decoder.vocabulary.spell(best['tokens'].tolist())}\n"
            )
    write_text(out, "".join(lines) + footer(split))
