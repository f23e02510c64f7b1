"""The repetition rule on subwords. `test_ngram_prior.py` has it on word vocabularies."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from helpers import ROOT
from osct_plugin.formats.checkpoint import load_checkpoint
from osct_plugin.priors.repetition import Repetition, lexicon_of, size_from_references
from osct_plugin.text.segmenters import ENGLISH
from osct_plugin.text.vocabulary import END, SubwordVocabulary, learn_subwords

CORPUS = ["x a red circle of A Red Circle and a square , in Photo Phot graph Barn um (b) then"] * 2
WORDS = ["a", "red", "Red", "circle,", "1763", "1736", "1863", "(a)", "(b)", "Barnum", "Photo", "Photograph"]


def pretrained(kind):
    """Train a tokenizer that has a token per digit, as SmolVLM's does."""
    tokenizer = Tokenizer(models.BPE())
    spaces = pre_tokenizers.ByteLevel() if kind == "byte-level" else pre_tokenizers.Metaspace()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([spaces, pre_tokenizers.Digits(individual_digits=True)])
    tokenizer.decoder = decoders.ByteLevel() if kind == "byte-level" else decoders.Metaspace()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(CORPUS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    return SubwordVocabulary(tokenizer.to_str())


@pytest.fixture(scope="module", params=["own", "byte-level", "sentencepiece"])
def vocabulary(request):
    return learn_subwords(CORPUS, 1, ENGLISH) if request.param == "own" else pretrained(request.param)


def bias_after(tokens, vocabulary, size=3):
    bias = torch.zeros(1, len(vocabulary.symbols))
    Repetition(lexicon_of(vocabulary), size).add_to(bias, torch.tensor([[END, END, *tokens]]))
    return bias[0]


def allowed_start(caption, vocabulary, size=3):
    """The caption, up to its first banned token."""
    tokens = vocabulary.encode(caption)
    banned = (
        index for index, token in enumerate(tokens) if bias_after(tokens[:index], vocabulary, size)[token]
    )
    return vocabulary.decode(tokens[: next(banned, None)]).strip()


def test_the_ban_ignores_case_and_punctuation(vocabulary):
    assert allowed_start("A Red Circle, of a red circle", vocabulary) == "A Red Circle, of a red"


def test_years_of_one_century_and_panel_labels_are_no_repetition(vocabulary):
    caption = "in 1763 and 1765 and 1763, a Photograph (a) and a Photograph (b)"
    assert allowed_start(caption, vocabulary) == caption


@given(st.lists(st.sampled_from(WORDS), min_size=1, max_size=4), st.integers(1, 4))
def test_a_loop_is_stopped_between_words_and_not_before_an_ngram_repeats(vocabulary, phrase, size):
    words = phrase * 10
    allowed = allowed_start(" " + " ".join(words), vocabulary, size).split()
    assert allowed == words[: len(allowed)]
    assert len(allowed) <= len(phrase) + size
    ngrams = [" ".join(words[start : start + size]).lower() for start in range(len(allowed) + 2 - size)]
    assert len(set(ngrams)) < len(ngrams)


def test_a_banned_word_is_not_evaded_by_misspelling(vocabulary):
    def token(text):
        return vocabulary.token_texts().index(text)

    bias = bias_after(vocabulary.encode("a red Photo of a red"), vocabulary).repeat(2, 1)
    logits = torch.zeros_like(bias)
    logits[0, token(" Photo")] = logits[1, token(" square")] = 1
    Repetition(lexicon_of(vocabulary)).protect_spelling(bias, logits)
    banned = [[text for text in (" Photo", " Phot", "u", " square", ")") if row[token(text)]] for row in bias]
    assert banned == [[" Photo", " Phot", "u"], [" Photo"]]
    assert not bias[:, END].any()


def test_characters_of_an_unspaced_script_count_as_words():
    assert allowed_start("一只猫和一只猫", learn_subwords(["一只猫和"], 1, ENGLISH)) == "一只猫和一只"
    # Unseen characters are spelt in bytes, and are never cut halfway.
    assert allowed_start("猫犬鳥" * 4, learn_subwords(["a"], 1, ENGLISH)) == "猫犬鳥" * 2


@pytest.mark.parametrize(("repeating", "size"), [(0, 3), (1, 3), (2, 5)])
def test_the_size_is_the_shortest_that_99_percent_of_references_obey(vocabulary, repeating, size):
    references = ["a red circle of 1763 and a red circle of 1736"] * repeating + ["a a a"] * (100 - repeating)
    assert size_from_references(references, vocabulary) == size


@pytest.mark.parametrize(
    ("rule", "max_length", "size"), [("ban", 30, 3), ("ban", 200, 8), ("penalty", 200, 3)]
)
def test_an_older_checkpoints_rule_counts_words_too(tmp_path, rule, max_length, size):
    checkpoint = torch.load(ROOT / "tests/fixtures/format2/model.pt")
    prior = {"settings": {"repetition": rule}, "content": None}
    checkpoint["task_state"] |= {"prior": prior, "max_length": max_length}
    torch.save(checkpoint, tmp_path / "model.pt")
    assert load_checkpoint(tmp_path / "model.pt").state.prior["settings"]["repetition_size"] == size
