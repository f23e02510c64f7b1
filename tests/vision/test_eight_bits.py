import pytest
import torch
from torch import nn

from osct_plugin.vision import captioner_vision, eight_bits
from osct_plugin.vision.extractors import ExtractorOptions, build_extractor
from tiny_captioners import save_captioner

pytestmark = pytest.mark.skipif(not eight_bits.are_fast(), reason="needs an x86 CPU")


@torch.no_grad()
def test_a_layer_is_close_despite_a_huge_channel_and_each_row_is_on_its_own():
    torch.manual_seed(0)
    layer, vectors = nn.Linear(128, 40), torch.randn(2, 9, 128)
    vectors[..., 5] *= 100
    vectors[0, 0] = 0
    quick = eight_bits.EightBitLinear(layer)
    assert (quick(vectors) - layer(vectors)).norm() < 0.03 * layer(vectors).norm()
    torch.testing.assert_close(quick(vectors[1:]), quick(vectors)[1:])


def test_a_captioners_tower_is_hurried_only_when_asked(tmp_path, monkeypatch):
    monkeypatch.setattr(captioner_vision, "NARROWEST_TO_HURRY", 16)
    monkeypatch.setattr(captioner_vision, "has_fast_bfloat16", lambda device: False)
    for family in "idefics3", "llava":
        name = str(save_captioner(tmp_path / family, family))
        pixels = torch.randn(1, 1, *[1] * (family != "llava"), 3, 16, 16)
        with torch.inference_mode():
            exact, auto, quick = (
                build_extractor(ExtractorOptions(name, precision=precision))(pixels)[0]
                for precision in ("float32", "auto", "quickest")
            )
        assert torch.equal(exact, auto) and 0 < (quick - exact).norm() < 0.05 * exact.norm()
