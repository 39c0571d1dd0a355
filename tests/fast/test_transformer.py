import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shuffledet.fast.softmax import weighted_mean
from shuffledet.fast.training import speed_up
from shuffledet.fast.transformer import speed_up_transformers
from shuffledet.model.backbones import ViT
from tests import toys


@pytest.mark.parametrize(
    "shortcut", [speed_up_transformers, lambda block: speed_up(block, torch.empty(0), torch.bfloat16, False)]
)
def test_bf16_tokens_follow_the_plain_ones(shortcut):
    torch.manual_seed(0)
    plain, images = toys.disturbed(ViT("test_vit.r160_in1k")), torch.rand(2, 3, 64, 96)
    shortcut(quick := copy.deepcopy(plain))
    assert torch.equal(quick(images), wanted := plain(images))
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.cosine_similarity(quick(images).float(), wanted).min() > 0.999


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(1, 70), st.sampled_from([0.1, 3, 300]), st.sampled_from([-500, 0, 500]))
def test_the_compiled_softmax_matches_torch(length, spread, offset):
    torch.manual_seed(length)
    logits = (torch.randn(5, length) * spread + offset).bfloat16()
    wanted = logits.float().softmax(1)
    torch.testing.assert_close(
        weighted_mean(logits, torch.eye(length).bfloat16()).float(), wanted, rtol=0.02, atol=1e-9
    )
