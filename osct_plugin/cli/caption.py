"""Caption photos with a checkpoint."""

import json
import logging
import os
import re
from argparse import ArgumentParser, Namespace
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, get_args

from osct_plugin.cli.arguments import argument, options_from
from osct_plugin.errors import UserError, require
from osct_plugin.notices import warn_counted
from osct_plugin.options import flag_of, positive
from osct_plugin.priors.settings import RULE_DEFAULTS, PriorSettings
from osct_plugin.sources.image_names import files_below, is_photo

logger = logging.getLogger(__name__)

_BREAKS_LINE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
"""A name with one of these cannot be printed as it is, on a line with its caption."""


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="a checkpoint from fairseq-train or osct export")
    add("inputs", nargs="+", metavar="IMAGE_OR_DIR", help="photos, folders of them, or files of features")
    add("--together", action="store_true", help="the images are one example, and get one text")
    add(
        "--beam",
        type=argument(positive),
        metavar="N",
        help="1 is greedy (default: 5, or --nbest if that is more)",
    )
    add(
        "--decoding",
        choices=["beam", "consensus"],
        help="consensus draws 64 texts, and keeps the most typical (default: the checkpoint's own, or beam)",
    )
    add("--nbest", type=argument(positive), default=1, metavar="N", help="print the N best texts")
    add(
        "--no-repeat-ngram-size",
        type=argument(positive),
        default=0,
        metavar="N",
        help="never repeat an N-gram",
    )
    add("--extractor", metavar="NAME", help="the model's own extractor, if its folder has moved")
    add("--json", action="store_true", help='print [{"image", "caption"}], in input order')
    group = parser.add_argument_group("prior", "As in fairseq-generate. The default is the checkpoint's own.")
    for setting in fields(PriorSettings):
        choices = [*RULE_DEFAULTS] if setting.name == "repetition" else None
        value_type = get_args(setting.type)[0]
        group.add_argument(flag_of(setting.name), type=value_type, choices=choices, **setting.metadata)


def run(args: Namespace) -> None:
    from tqdm import tqdm

    from osct_plugin.inference.model import CaptionModel

    for name in ("fairseq", "osct_plugin.tasks"):
        logging.getLogger(name).setLevel(logging.WARNING)
    require(
        not (args.decoding == "consensus" and args.beam),
        "--decoding consensus has no beam. Leave out --beam.",
    )
    prior = asdict(options_from(args, PriorSettings))
    decoding = "beam" if args.beam else args.decoding
    model = CaptionModel(args.model, extractor=args.extractor, decoding=decoding, **prior)
    faults: list[UserError] = []
    inputs = [found for given in args.inputs for found in _expand(given, model.takes_photos, faults)]
    if args.together:
        require(not faults, "The images get no caption together, for the reasons above.")
        inputs = [("+".join(name for name, _ in inputs), [image for _, image in inputs])]
    beam = args.beam or max(5, args.nbest)
    found = model._search([image for _, image in inputs], args.nbest, beam, args.no_repeat_ngram_size)
    records: list[dict[str, Any]] = []
    progress = tqdm(found, total=len(inputs), unit="image", delay=3, disable=None)
    for (name, _), texts in zip(inputs, progress, strict=True):
        if isinstance(texts, UserError):
            _note(texts, faults)
        elif args.json:
            records.append({"image": name, "caption": texts[0].text})
            if args.nbest > 1:
                records[-1]["nbest"] = [{"caption": one.text, "score": one.score} for one in texts]
        else:
            shown = ascii(name) if _BREAKS_LINE.search(name) else name
            for one in texts:
                tqdm.write(f"{shown}\t{one.text}" + f"\t{one.score:.3f}" * (args.nbest > 1))
    if args.json:
        print(json.dumps(records, indent=2))
    require(not faults, f"{len(faults):,} input(s) got no caption, for the reasons above.")


def _expand(given: str, takes_photos: bool, faults: list[UserError]) -> list[tuple[str, Any]]:
    """Each image that an argument stands for, with its name."""
    from osct_plugin.sources.features.index import index_features, is_feature_file

    paths = [given]
    if Path(given).is_dir():
        files = files_below(Path(given))
        photos, features = [path for path in files if is_photo(path.name)], [*filter(is_feature_file, files)]
        taken = (photos or features) if takes_photos else (features or photos)
        others = sorted({*files} - {*taken})
        warn_counted("Passed over COUNT file(s) of a kind that this model does not read", others)
        paths = [*map(os.fspath, taken)]
        if not paths:
            _note(UserError(f"{given} holds no photos."), faults)
    images: list[tuple[str, Any]] = []
    for path in paths:
        try:
            if not is_feature_file(file := Path(path)) or file.suffix.lower() in (".npy", ".npz"):
                images.append((path, path))
            elif not any(getattr(image, "file", None) == file for _, image in images):
                # A TSV file brings its other parts with it.
                images += [(entry.key, entry) for entry in index_features([file])]
        except UserError as error:
            _note(error, faults)
    return images


def _note(fault: UserError, faults: list[UserError]) -> None:
    logger.error("%s", fault)
    faults.append(fault)
