import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from osct_plugin.cli.main import main
from osct_plugin.data.extractors import build_extractor
from osct_plugin.data.features import FeatureFile
from osct_plugin.data.folder import DataFolder
from osct_plugin.data.images import find_images, load_pixels
from osct_plugin.errors import UserError


@pytest.fixture
def scenes(tmp_path):
    main(["demo-data", str(tmp_path / "scenes"), "--scenes", "20"])
    return tmp_path / "scenes"


def prepare(source, *flags):
    out = source.parent / "data"
    main(["prepare", str(source), "--out", str(out), "--extractor", "patches", "--min-count", "1", *flags])
    return DataFolder(out)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_scenes_are_seeded_and_described_truly(scenes, tmp_path):
    main(["demo-data", str(tmp_path / "again"), "--scenes", "20"])
    assert contents(scenes) == contents(tmp_path / "again")
    checked = 0
    for record in map(json.loads, (scenes / "metadata.jsonl").read_text().splitlines()):
        centre = Image.open(scenes / record["file_name"]).getpixel((48, 48))
        for sentence in " ".join(record["captions"]).lower().split("."):
            for channel, colour in enumerate((" red ", " green ", " blue ")):
                if "middle" in sentence and colour in sentence:
                    assert np.argmax(centre) == channel
                    checked += 1
    assert checked


def test_each_image_gets_its_own_features_and_raw_references(scenes):
    data = prepare(scenes)
    assert [data.manifest.counts[split]["images"] for split in ("train", "valid", "test")] == [16, 2, 2]
    records = {row["file_name"]: row for row in map(json.loads, (scenes / "metadata.jsonl").open())}
    features = FeatureFile(data.path / "features.h5")
    for image in data.images("train") + data.images("test"):
        assert image.references == records[image.id]["captions"]
        top_right = load_pixels(scenes / image.id, 24)[:, :8, 16:]
        np.testing.assert_allclose(features[image.id][2, :192], 2 * top_right.flatten() - 1, atol=1e-3)


def test_a_coco_folder_and_a_dictionary_from_training_alone(tmp_path):
    coco = tmp_path / "coco"
    (coco / "annotations").mkdir(parents=True)
    for split, ids, caption in (("train", (1, 2), "A <unk> cat."), ("val", (3, 4), "A quokka.")):
        (coco / f"{split}2017").mkdir()
        for key in ids:
            Image.new("L", (9, 7)).save(coco / f"{split}2017/{key:04}.jpg")
        document = {
            "images": [{"id": key, "file_name": f"{key:04}.jpg"} for key in ids],
            "annotations": [{"image_id": key, "caption": caption} for key in ids],
        }
        (coco / f"annotations/captions_{split}2017.json").write_text(json.dumps(document))
    data = prepare(coco)
    assert [image.id for image in data.images("train")] == ["1", "2"]
    assert {image.id for split in ("valid", "test") for image in data.images(split)} == {"3", "4"}
    assert (data.path / "dict.txt").read_text() == ". 2\na 2\ncat 2\n"


def test_joining_and_cutting_are_counted(scenes, capsys):
    data = prepare(scenes, "--join-captions", "--max-length", "20")
    assert data.manifest.counts["train"].items() >= {"references": 16, "cut_references": 16}.items()
    assert "cut at 20 tokens" in capsys.readouterr().out


def test_a_missing_photo_stops_the_work_unless_skipped(scenes):
    (scenes / "images/00003.png").unlink()
    with pytest.raises(UserError, match=r"1 of 20 .*images/00003\.png.*--skip-missing"):
        prepare(scenes)
    assert prepare(scenes, "--skip-missing").manifest.counts["train"]["images"] == 15


def test_a_broken_photo_is_named_and_the_earlier_folder_stays_whole(scenes):
    folder = prepare(scenes).path
    before = contents(folder)
    photo = scenes / "images/00019.png"
    photo.write_bytes(photo.read_bytes()[:100])
    with pytest.raises(UserError, match=r"00019\.png"):
        prepare(scenes, "--grid", "2")
    assert contents(folder) == before


def test_someone_elses_folder_is_not_written_into(scenes):
    shutil.copytree(scenes, scenes.parent / "data")
    with pytest.raises(UserError, match="is not a DATA folder"):
        prepare(scenes)


def test_names_are_found_in_nested_folders_unless_ambiguous(tmp_path):
    for name in ("x/cafe\u0301 1.JPG", "x/twin.jpg", "y/twin.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    found = find_images(tmp_path, ["caf\u00e9 1.JPG", "y\\twin.jpg", "z/twin.jpg"])
    assert found == [tmp_path / "x/cafe\u0301 1.JPG", tmp_path / "y/twin.jpg", None]
    with pytest.raises(UserError, match="could be any of"):
        find_images(tmp_path, ["twin.jpg"])


@pytest.mark.parametrize(
    ("mode", "colour", "grey"),
    [("L", 51, 0.2), ("I;16", 51 * 257, 0.2), ("CMYK", (204, 204, 204, 0), 0.2), ("RGBA", (9, 9, 9, 0), 1)],
)
def test_image_modes(tmp_path, mode, colour, grey):
    Image.new(mode, (5, 9), colour).save(tmp_path / "a.tiff")
    np.testing.assert_allclose(load_pixels(tmp_path / "a.tiff", 4), np.full((3, 4, 4), grey), atol=0.005)


def test_a_rotated_photo_is_set_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 3
    Image.fromarray(np.array([[255, 0], [0, 0]], np.uint8)).save(tmp_path / "a.png", exif=exif)
    assert load_pixels(tmp_path / "a.png", 2)[0].tolist() == [[0, 0], [0, 1]]


@pytest.mark.parametrize(("kind", "leading"), [("dinov2", 1), ("vit", 1), ("resnet", 0)])
def test_a_vision_model_gives_its_class_token_and_a_pooled_grid(tmp_path, kind, leading):
    from transformers import AutoConfig, AutoModel

    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "patch_size": 8,
        "image_size": 64,
    }
    if kind == "resnet":
        sizes = {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1]}
    model = AutoModel.from_config(AutoConfig.for_model(kind, **sizes)).eval()
    model.save_pretrained(tmp_path)
    processor = {
        "image_processor_type": "ViTImageProcessor",
        "image_mean": [0.5] * 3,
        "image_std": [0.25] * 3,
    }
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor | {"size": 64}))

    assert build_extractor(str(tmp_path), grid=2, image_size=None).image_size == 64
    pixels = torch.rand(1, 3, 32, 32)
    regions = build_extractor(str(tmp_path), grid=2, image_size=32)(pixels)[0]
    options = {"interpolate_pos_encoding": True} if kind == "vit" else {}
    states = model((pixels - 0.5) / 0.25, **options).last_hidden_state[0]
    top_right = states[[3, 4, 7, 8]].mean(dim=0) if leading else states[:, :2, 2:].mean(dim=(1, 2))
    assert regions.shape == (leading + 4, 8)
    torch.testing.assert_close(regions[leading + 1], top_right)
    assert not leading or torch.allclose(regions[0], states[0], atol=1e-5)


def test_a_folder_that_holds_no_model_is_named(tmp_path):
    with pytest.raises(UserError, match="Cannot load the vision model"):
        build_extractor(str(tmp_path), 3, None)
