import pytest
import torch
from fairseq.data import Dictionary
from hypothesis import given
from hypothesis import strategies as st
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider_scorer import CiderScorer

from osct_plugin.metrics.ngram_scores import NO_WORD, ReferenceCorpus, sentence_bleu
from osct_plugin.metrics.token_scorer import TokenScorer

# Few words make many matches. The largest would overflow four ids packed in one integer.
WORDS = st.sampled_from([0, 1, 2, 60_000, 999_999])
REFERENCES = st.lists(st.lists(WORDS, min_size=1, max_size=10), min_size=1, max_size=4)
IMAGES = st.lists(st.tuples(REFERENCES, st.lists(WORDS, max_size=10)), min_size=2, max_size=6)


def text(words):
    return " ".join(map(str, words))


def oracle(references, hypotheses, sigma=6.0):
    scorer = CiderScorer(sigma=sigma)
    for hypothesis, texts in zip(hypotheses, references, strict=True):
        scorer += (hypothesis, texts)
    return scorer.compute_score()[1].tolist()


def as_tensors(images):
    corpus = ReferenceCorpus([references for references, _ in images], 1_000_000)
    length = max(1, *(len(words) for _, words in images))
    words = torch.tensor([[words + [NO_WORD] * (length - len(words))] for _, words in images])
    return corpus, words


@given(IMAGES, st.sampled_from([6.0, 1.5]))
def test_cider_equals_pycocoevalcaps(images, sigma):
    corpus, words = as_tensors(images)
    expected = oracle(
        [[*map(text, texts)] for texts, _ in images], [text(words) for _, words in images], sigma
    )
    scores = corpus.cider(words, corpus.select(range(len(images))), sigma)
    assert scores.flatten().tolist() == pytest.approx(expected, abs=1e-5)
    # Frequencies come from the whole corpus, whatever the batch.
    twice = corpus.cider(words[[1]].expand(-1, 2, -1), corpus.select([1]), sigma)
    assert twice.flatten().tolist() == pytest.approx([expected[1]] * 2, abs=1e-5)


@given(IMAGES)
def test_sentence_bleu_equals_pycocoevalcaps(images):
    corpus, words = as_tensors(images)
    references = {row: [*map(text, texts)] for row, (texts, _) in enumerate(images)}
    hypotheses = {row: [text(words)] for row, (_, words) in enumerate(images)}
    expected = Bleu().compute_score(references, hypotheses, verbose=0)[1][3]
    scores = sentence_bleu(words, corpus.select(range(len(images))))
    assert scores.flatten().tolist() == pytest.approx(expected, abs=1e-5)


@pytest.fixture
def dictionary():
    dictionary = Dictionary()
    dictionary.encode_line("a cat dog with . ,")
    return dictionary


def encoded(dictionary, texts):
    rows = [[*text.split(), *["<pad>"] * 8][:8] for text in texts]
    return torch.tensor([[[dictionary.index(token) for token in row]] for row in rows])


@pytest.mark.parametrize("end_token", [True, False])
def test_tokens_are_scored_without_punctuation_and_with_rare_words(dictionary, end_token):
    references = [["a cat , a quokka .", "a cat ."], ["a dog with a quokka ."], ["a wombat ."]]
    scorer = TokenScorer([[text.split() for text in image] for image in references], dictionary, end_token)
    tokens = encoded(dictionary, ["a . cat , a </s>", "a dog with a dog with a dog", "<unk> </s>"])
    end = " END" * end_token
    expected = oracle(
        [[text.replace(",", "").replace(".", "") + end for text in image] for image in references],
        [f"a cat a{end}", "a dog with a dog with a dog", end],
    )
    scores = scorer.corpus.cider(scorer.words(tokens), scorer.corpus.select(range(3)))
    assert scores.flatten().tolist() == pytest.approx(expected, abs=1e-5)
    assert scores[2] == 0 < scores[0]


def test_bad_endings_ignore_punctuation(dictionary):
    scorer = TokenScorer([[["cat"]]], dictionary, end_token=True)
    tokens = encoded(dictionary, ["a cat with a . </s>", "a cat . </s>", "cat with", ". </s>"])
    assert scorer.ends_badly(tokens).flatten().tolist() == [True, False, True, False]
