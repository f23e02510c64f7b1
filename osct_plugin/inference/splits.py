"""A checkpoint on one split of a DATA folder: its texts, and its validation figures."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence

from osct_plugin.data.features import FeatureFile
from osct_plugin.data.folder import FEATURES, DataFolder
from osct_plugin.files import write_text
from osct_plugin.inference.decoding import Decoder
from osct_plugin.rewards.reward import Reward, RewardSettings
from osct_plugin.rewards.spec import SUM, Term
from osct_plugin.sources.example import Example
from osct_plugin.tasks.checkpoints import open_alone
from osct_plugin.tasks.dataset import CaptionDataset
from osct_plugin.text.vocabulary import END, PAD

BATCH_SIZE, PRETRAINED_BATCH_SIZE = 100, 16


def footer(split: str, beam: int) -> str:
    return f"Generate {split} with beam={beam}: as osct caption decodes\n"


def write_split_texts(
    checkpoint: Path, data: DataFolder, split: str, out: Path, beam: int, untuned: bool
) -> None:
    """In the format of `fairseq-generate`. `untuned` leaves out an adapter."""
    examples, lines = data.examples(split), []
    for row, (score, text) in enumerate(decoded(checkpoint, data, examples, beam, untuned)):
        # As in fairseq's own output, the reference shows later which data the texts were for.
        lines += [f"T-{row}\t{' '.join(reference.split())}\n" for reference in examples[row].references[:1]]
        lines.append(f"H-{row}\t{score:.4f}\t{text}\n")
    write_text(out, "".join(lines) + footer(split, beam))


def validation_figures(
    checkpoint: Path, data: DataFolder, terms: tuple[Term, ...], untuned: bool
) -> dict[str, float]:
    """What training's validation would give this model, whose vocabulary may be another than the data's."""
    examples, vocabulary = data.examples("valid"), data.vocabulary
    texts = [
        torch.tensor([*vocabulary.encode(text), END])
        for _, text in decoded(checkpoint, data, examples, 1, untuned)
    ]
    figures = {}
    for name, scale, settings in ("cider", 100, RewardSettings()), (SUM, 1, RewardSettings(terms)):
        reward, total = Reward(settings, examples, vocabulary), 0.0
        for rows in _batches(len(examples), BATCH_SIZE):
            tokens = pad_sequence([texts[row] for row in rows], True, PAD).unsqueeze(1)
            total += float(reward(tokens, reward.batch(rows)).sum())
        # Rounded as the log's figures are, so that equal models tie.
        figures[name] = round(scale * total / len(examples), 2 if name == "cider" else 6)
    return figures


def decoded(
    checkpoint: Path, data: DataFolder, examples: Sequence[Example], beam: int, untuned: bool
) -> Iterator[tuple[float, str]]:
    """Each example's best score and text, as `osct caption` decodes, from the stored features."""
    decoder = Decoder(open_alone(checkpoint))
    if untuned:
        decoder.model.decoder.forget_adapter()
    with data.reading(FEATURES) as path:
        features = FeatureFile(path)
    data.check_features(features, examples)
    vocabulary = decoder.vocabulary
    # Beside subwords, an earlier model's words are read as finished text.
    spell = vocabulary.text if data.vocabulary.subwords and not vocabulary.subwords else vocabulary.spell
    decoder.check_fields(examples)
    dataset = CaptionDataset(
        "", examples, features, vocabulary, decoder.max_length, with_fields=decoder.reads_fields
    )
    for rows in _batches(
        len(examples), PRETRAINED_BATCH_SIZE if decoder.model.decoder.is_frozen else BATCH_SIZE
    ):
        batch = dataset.collater([dataset[row] for row in rows])
        for best, *_ in decoder.search(batch["net_input"], beam):
            yield float(best["score"]), spell(best["tokens"].tolist())


def _batches(count: int, size: int) -> list[range]:
    return [range(start, min(start + size, count)) for start in range(0, count, size)]
