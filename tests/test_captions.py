import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from osct_plugin.data import selection
from osct_plugin.data.captions import CaptionedImage, read_captions
from osct_plugin.errors import UserError

CAPTIONS = {"a.jpg": ["A café “au lait” on a table.", "NA"], "007.jpg": ["A naïve dog’s bowl"]}


def as_flickr(captions):
    return "".join(f"{name}#{n}\t{text}\n" for name in captions for n, text in enumerate(captions[name]))


def as_coco(captions):
    images = [{"id": name, "file_name": name} for name in captions]
    annotations = [{"image_id": name, "caption": text} for name in captions for text in captions[name]]
    return json.dumps({"images": images, "annotations": annotations}, ensure_ascii=False, indent=1)


def as_json_lines(captions):
    records = [{"file_name": name, "captions": texts} for name, texts in captions.items()]
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


WRITERS = {"Flickr8k.token.txt": as_flickr, "captions.json": as_coco, "metadata.jsonl": as_json_lines}


def read(source):
    return {image.id: image.references for image in read_captions(source)}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\n\n"])
def test_files_as_people_save_them(tmp_path, name, encoding, line_end):
    (tmp_path / name).write_bytes(WRITERS[name](CAPTIONS).replace("\n", line_end).encode(encoding))
    assert read(tmp_path / name) == read(tmp_path) == CAPTIONS


TEXTS = st.text("aé你 #,\"'\\{[|\u2028", min_size=1).map(lambda text: f"A{text}z")


@pytest.mark.parametrize("name", WRITERS)
@given(
    st.dictionaries(
        st.from_regex(r"[a0\[][a0 ]{0,3}\.jpg", fullmatch=True), st.lists(TEXTS, min_size=1), min_size=1
    )
)
def test_captions_come_back_as_written(tmp_path_factory, name, captions):
    path = tmp_path_factory.getbasetemp() / name
    # A few bytes of gibberish need the byte-order mark: without it their encoding is anyone's guess.
    path.write_text(WRITERS[name](captions), "utf-8-sig")
    assert read(path) == captions


def test_a_number_and_its_text_are_one_coco_id(tmp_path):
    document = {"images": [{"id": 42}], "annotations": [{"image_id": "42", "caption": "A\ncat"}]}
    (tmp_path / "c.json").write_text(json.dumps(document))
    assert read(tmp_path / "c.json") == {"42": ["A\ncat"]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.txt", "a.jpg#0\tA cat\nno tab here\n", "line 2: expected"),
        ("c.txt", "a.jpg#0\tA cat\tanother column\n", "line 1: expected"),
        ("c.txt", "", "holds no captions"),
        ("c.json", '{"images": [\n', "line 2: broken JSON"),
        ("c.json", "[" * 100_000, "too deeply"),
        (
            "c.json",
            '{"images": [], "annotations": [{"image_id": 1, "caption": "A"}]}',
            "annotation 1 is for image 1",
        ),
        ("c.json", '{"images": [{"id": 1}], "annotations": [{"image_id": 1}]}', 'no usable "caption"'),
        ("c.json", '{"images": [{"id": 1}, {"id": "1"}], "annotations": []}', "twice: 1"),
        ("c.jsonl", '{"file_name": "a", "text": "A", "split": "tst"}', "line 1: unknown split 'tst'"),
        ("c.jsonl", '{"file_name": "a", "captions": [null]}', "not text"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_file_is_named_with_the_place(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read_captions(tmp_path / name)


def test_a_folder_for_each_split_keeps_its_images(tmp_path, caplog):
    for folder in ("train", "validation", "test"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "metadata.jsonl").write_text(as_json_lines({"1.jpg": ["A cat"]}))
    splits = {image.file: image.split for image in selection.with_splits(read_captions(tmp_path), seed=1)}
    assert splits == {"train/1.jpg": "train", "validation/1.jpg": "valid", "test/1.jpg": "test"}
    assert "too few for CIDEr" in caplog.text


def test_flickr_splits(tmp_path, caplog):
    (tmp_path / "Flickr8k.token.txt").write_text(as_flickr({name: ["A cat"] for name in "abcd"}))
    for split, name in (("train", "a"), ("dev", "b"), ("test", "c")):
        (tmp_path / f"Flickr_8k.{split}Images.txt").write_text(f"{name}\n")
    images = selection.with_splits(read_captions(tmp_path), seed=1)
    assert {image.id: image.split for image in images} == {"a": "train", "b": "valid", "c": "test"}
    assert "Skipped 1 image(s) in no split: d" in caplog.text
    (tmp_path / "Flickr_8k.testImages.txt").write_text("c\na\n")
    with pytest.raises(UserError, match="a is in the test split too"):
        read_captions(tmp_path)


@pytest.mark.parametrize(
    ("given_splits", "expected"),
    [
        ([None] * 50, (40, 5, 5)),
        (["valid"] * 50, (40, 5, 5)),
        (["train"] * 40 + ["valid"] * 10, (40, 5, 5)),
        (["train"] * 48 + ["test"] * 2, (43, 5, 2)),
    ],
)
def test_missing_splits_are_drawn_by_seed_whatever_the_order(given_splits, expected):
    images = [CaptionedImage(str(n), ["A cat"], split=split) for n, split in enumerate(given_splits)]
    first, backwards, other = (
        {image.id: image.split for image in selection.with_splits(order, seed)}
        for order, seed in ((images, 1), (images[::-1], 1), (images, 2))
    )
    assert tuple([*first.values()].count(split) for split in ("train", "valid", "test")) == expected
    assert first == backwards != other


def test_joined_captions_are_sentences_in_seeded_order():
    image = CaptionedImage("a", ["One", "Two.", "Three .", "Four!"])
    texts = {selection.joined(image, seed).references[0] for seed in range(20)}
    assert len(texts) > 5 and selection.joined(image, 1) == selection.joined(image, 1)
    assert all(
        sorted(text.replace(" .", ".").split()) == ["Four!", "One.", "Three.", "Two."] for text in texts
    )
