import json
from itertools import pairwise

import pytest
import torch
from fairseq import checkpoint_utils
from fairseq.dataclass.configs import GenerationConfig
from hypothesis import given
from hypothesis import strategies as st

from helpers import ARCHITECTURES, PLUGIN, batch, build, command, logged
from osct_plugin.models.packing import Packing
from osct_plugin.priors.repetition import RepeatBlocker, repeating_words
from osct_plugin.rl.rollout import roll_out


def generate(run, sample, models=None, **options):
    models = models or [run.model]
    generator = run.task.build_generator(models, GenerationConfig(**options))
    return run.task.inference_step(generator, models, sample)


def log_probs(model, sample, row, tokens):
    words = tokens.view(1, 1, -1)
    context = model.context({name: part[[row]] for name, part in sample["net_input"].items()})
    return model.log_policy(words, context, Packing(words.shape)).gather(1, tokens.unsqueeze(1)).squeeze(1)


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("options", [{"beam": 3}, {"beam": 2, "sampling": True}])
def test_search_scores_equal_the_teacher_forced_ones_as_images_finish(animals, arch, options):
    run = build(animals, arch=f"{arch}_tiny")
    sample = batch(run, range(0, 100, 4))
    # A likelier end token makes the images finish at different steps.
    run.model.decoder.output.weight.data[2] *= 4
    logits = run.model.decoder.policy_logits
    run.model.decoder.policy_logits = lambda *inputs: (
        logits(*inputs) + 1.5 * (torch.arange(len(run.task.target_dictionary)) == 2)
    )
    found = generate(run, sample, **options)
    assert len({max(len(hypothesis["tokens"]) for hypothesis in image) for image in found}) > 1
    for row, image in enumerate(found):
        for hypothesis in image:
            assert hypothesis["tokens"][:-1].min() >= 4
            expected = log_probs(run.model, sample, row, hypothesis["tokens"])
            torch.testing.assert_close(hypothesis["positional_scores"], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_a_beam_of_one_is_the_greedy_roll_out(animals, arch):
    run = build(animals, arch=f"{arch}_tiny")
    sample = batch(run, range(0, 40, 4))
    found = [image[0]["tokens"][:-1].tolist() for image in generate(run, sample, beam=1)]
    rolled = roll_out(run.model.decoder, run.model.context(sample["net_input"]), 0, greedy=True)
    assert found == [text[text > 2].tolist() for text in rolled[:, 0]]


def test_an_ensemble_of_architectures_averages_their_probabilities(animals, warm_start, gru):
    run = build(animals)
    paths = [str(warm_start.checkpoint), str(gru.checkpoint)]
    models, _ = checkpoint_utils.load_model_ensemble(paths, task=run.task)
    sample = batch(run, range(0, 20, 4))
    for row, (best, _) in enumerate(generate(run, sample, models, beam=2)):
        mean = sum(log_probs(model, sample, row, best["tokens"]).exp() for model in models) / 2
        torch.testing.assert_close(best["positional_scores"], mean.log(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{"beam": 1}, {"beam": 3}, {"beam": 3, "sampling": True}])
def test_no_ngram_repeats_when_blocked(animals, options):
    run = build(animals)
    run.model.decoder.output.weight.data *= 3

    def repeats(size):
        found = generate(run, batch(run, range(20)), no_repeat_ngram_size=size, **options)
        texts = [hypothesis["tokens"].tolist() for image in found for hypothesis in image]
        return any(len(set(pairwise(text))) < len(text) - 1 for text in texts)

    assert repeats(0) and not repeats(2)


@given(st.lists(st.integers(0, 2), max_size=12), st.integers(1, 4))
def test_repeating_words_equals_brute_force(prefix, size):
    seen = [prefix[start : start + size] for start in range(len(prefix) - size + 1)]
    expected = [[*prefix, word][-size:] in seen for word in range(3)]
    assert repeating_words(torch.tensor([prefix], dtype=torch.long), size, 3).tolist() == [expected]


def test_a_row_with_every_word_banned_is_left_alone():
    allowed = torch.tensor([[-torch.inf] * 4 + [-1.0]])
    assert torch.equal(RepeatBlocker(1)(torch.tensor([[2, 4, 1]]), allowed, 1, 1, 1), allowed)


def test_generated_text_scores_what_validation_logged(animals, warm_start, tmp_path):
    flags = [
        "--path",
        warm_start.checkpoint,
        "--gen-subset",
        "valid",
        "--beam",
        1,
        "--results-path",
        tmp_path,
    ]
    command("fairseq-generate", animals, *PLUGIN, *flags)
    flags = ["--hypotheses", tmp_path / "generate-valid.txt", "--metrics", "CIDEr", "--json"]
    scores = json.loads(command("osct", "score", "--references", animals, *flags).stdout)
    assert scores["CIDEr"] == pytest.approx(logged(warm_start, "valid")[-1]["valid_cider"], abs=0.01)
    assert scores["CIDEr"] > 50
