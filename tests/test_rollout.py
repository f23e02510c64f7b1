import pytest
import torch

from helpers import ARCHITECTURES, batch, build
from osct_plugin.models.packing import Packing
from osct_plugin.rl.rollout import Sampler, in_bfloat16, roll_out

PAD, END = 1, 2


@pytest.fixture(params=ARCHITECTURES)
def run(request, animals):
    run = build(animals, arch=f"{request.param}_tiny")
    run.model.eval().requires_grad_(False)
    run.context = run.model.context(batch(run, [0, 5, 9])["net_input"])
    return run


def rescored(run, tokens, temperature=1):
    packing = Packing(tokens.shape)
    return packing.unpack(run.model.log_policy(tokens, run.context, packing, temperature))


def test_texts_hold_only_words_and_are_padded_after_their_first_end(run):
    tokens = roll_out(run.model.decoder, run.context, 50, greedy=True)
    assert tokens.shape == (3, 51, 12)
    texts = tokens.flatten(0, 1).tolist()
    for text in texts:
        length = text.index(END) if END in text else len(text)
        assert min(text[:length], default=4) >= 4
        assert set(text[length + 1 :]) <= {PAD}
    assert {END in text for text in texts} == {True, False}


def test_the_greedy_text_takes_the_likeliest_words_even_beside_samples(run):
    greedy = roll_out(run.model.decoder, run.context, 4, greedy=True)[:, 4:]
    log_policy = rescored(run, greedy)
    log_policy[:, :, 0, END] = -torch.inf
    assert torch.equal(log_policy.argmax(dim=3)[greedy != PAD], greedy[greedy != PAD])


@pytest.mark.parametrize("temperature", [1, 0.5])
def test_samples_follow_the_policy(run, temperature):
    run.model.decoder.max_length = 1
    run.model.decoder.output.weight.mul_(3)
    tokens = Sampler(True, temperature)(run.model.decoder, run.context, 20_000, greedy=False)
    expected = rescored(run, tokens[:, :1], temperature)[:, 0, 0].exp()
    shares = torch.nn.functional.one_hot(tokens[..., 0], expected.size(1)).float().mean(dim=1)
    torch.testing.assert_close(shares, expected, atol=0.012, rtol=0)


def test_off_the_cpu_no_step_depends_on_a_value(run):
    """What a CUDA graph needs. Tensors on the meta device have no values, so reading one would raise."""
    decoder = run.model.decoder.to("meta")
    context = {name: part.to("meta") for name, part in run.context.items()}
    assert roll_out(decoder, context, 5, greedy=True).shape == (3, 6, 12)


def test_the_bfloat16_twin_follows_the_weights_in_place(run):
    sampler, decoder = Sampler(use_graphs=True), run.model.decoder
    address = sampler.bfloat16_twin(decoder).output.weight.data_ptr()
    decoder.output.weight.normal_()
    twin = sampler.bfloat16_twin(decoder)
    assert twin.output.weight.data_ptr() == address
    greedy = roll_out(twin, in_bfloat16(run.context), 0, greedy=True)
    assert_nearly_greedy(run, greedy)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_replayed_graph_draws_afresh_from_the_present_weights(run):
    sampler, decoder = Sampler(use_graphs=True), run.model.cuda().decoder
    run.context = {name: part.cuda() for name, part in run.context.items()}
    first, second = (sampler(decoder, run.context, 5, greedy=True) for _ in range(2))
    assert not torch.equal(first[:, :5], second[:, :5])
    decoder.output.weight.normal_()
    assert_nearly_greedy(run, sampler(decoder, run.context, 5, greedy=True)[:, 5:])


def assert_nearly_greedy(run, tokens):
    log_policy = rescored(run, tokens)
    log_policy[:, :, 0, END] = -torch.inf
    shortfall = log_policy.amax(dim=3) - log_policy.gather(3, tokens.unsqueeze(3)).squeeze(3)
    assert shortfall[tokens != PAD].max() < 0.3
