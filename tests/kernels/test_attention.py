"""Each attention kernel gives what SDPA gives with a dense mask."""

import random
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tinyds.kernels import attention_cpu, attention_cuda
from tinyds.kernels.visibility import Visibility, attend_by_segment

CPU = torch.device("cpu")


def random_documents(seed, tokens, scale):
    """The positions of two sequences, a window or None, and the dense mask that they mean."""
    draw = random.Random(seed)
    longest, window = scale * draw.choice([1, 5, 100]), draw.choice([None, 1, 3 * scale, 11 * scale])
    rows = [np.concatenate([np.arange(draw.randint(1, longest)) for _ in range(tokens)])[:tokens] for _ in range(2)]
    positions = np.stack(rows)
    document, index = torch.from_numpy((positions == 0).cumsum(1)), torch.arange(tokens)
    distance = index[:, None] - index
    mask = (document[:, :, None] == document[:, None]) & (distance >= 0) & (distance < (window or tokens))
    return positions, window, mask[:, None]


def with_gradients(output, inputs):
    return [output, *torch.autograd.grad(output.square().sum(), inputs)]


@pytest.mark.parametrize("seed", range(20))
def test_attention_by_segment_equals_a_dense_mask(seed):
    positions, window, mask = random_documents(seed, tokens=45, scale=1)
    torch.manual_seed(seed)
    inputs = [torch.randn(2, 3, 45, 8, requires_grad=True) for _ in range(3)]
    actual = attend_by_segment(*inputs, Visibility(positions, window, CPU, band_rows=8), scale=0.3, dropout=0.0)
    expected = F.scaled_dot_product_attention(*inputs, mask, scale=0.3).transpose(1, 2)
    torch.testing.assert_close(with_gradients(actual, inputs), with_gradients(expected, inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("document", "window"), [(10, None), (2048, 256)])
def test_short_documents_and_windows_need_far_fewer_scores_than_causal_attention(document, window):
    visibility = Visibility(np.arange(2048)[None] % document, window, CPU, attention_cpu.MASKED_BAND_ROWS)
    scores = sum(band.mask_RS.numel() for segment in visibility.segments for band in segment.bands)
    assert scores < 0.4 * 2048**2 / 2


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("seed", range(6))
def test_the_block_mask_lists_the_blocks_that_torch_would(seed):
    tokens = 640 if seed else 600
    positions, window, mask = random_documents(seed, tokens, scale=40)
    ours = attention_cuda.block_mask_of(Visibility(positions, window, CPU, band_rows=8))
    theirs = create_block_mask(lambda b, h, q, k: mask[b, 0, q, k], 2, None, tokens, tokens, device="cpu")
    assert torch.equal(ours.to_dense(), theirs.to_dense())
    if tokens % 128 == 0:  # torch takes no block of a ragged last row to be full
        assert torch.equal(ours.full_kv_num_blocks, theirs.full_kv_num_blocks)
    if seed < 2:
        inputs = torch.randn(3, 2, 1, tokens, 16)
        torch.testing.assert_close(
            flex_attention(*inputs, block_mask=ours), F.scaled_dot_product_attention(*inputs, mask)
        )


def test_flex_attention_is_not_used_where_it_fails_its_check():
    assert "fails here" in attention_cuda.flex_failure(CPU, torch.float32, 16)  # it has no backward pass on a CPU


@pytest.mark.parametrize(("capability", "is_used"), [((7, 0), False), ((7, 5), False), ((8, 0), True), ((9, 0), True)])
def test_flex_attention_is_used_from_ampere_on(capability, is_used, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "card")
    monkeypatch.setattr(attention_cuda, "flex_failure", lambda *_: None)
    assert (attention_cuda.flex_obstacle(torch.device("cuda"), torch.float16, 64) is None) == is_used


@pytest.mark.parametrize("kernel", [attention_cpu.in_bands, attention_cuda.with_repeated_heads])
@pytest.mark.parametrize(("tokens", "key_heads", "masked"), [(1, 4, False), (23, 2, False), (16, 1, True)])
def test_our_causal_kernels_equal_sdpa(kernel, tokens, key_heads, masked, monkeypatch):
    monkeypatch.setattr(attention_cpu, "_BAND_ROWS", 8)
    torch.manual_seed(0)
    inputs = [torch.randn(2, heads, tokens, 8).requires_grad_() for heads in (4, key_heads, key_heads)]
    mask = torch.ones(1, 1, tokens, tokens, dtype=torch.bool).tril().triu(-3) if masked else None
    module = types.SimpleNamespace(num_key_value_groups=4 // key_heads)
    expected = F.scaled_dot_product_attention(*inputs, mask, is_causal=not masked, scale=0.3, enable_gqa=True)
    actual = kernel(module, *inputs, mask, dropout=0.0, scaling=0.3, is_causal=True)[0].transpose(1, 2).float()
    direction, tolerance = torch.randn_like(expected), 5e-2 if kernel is attention_cpu.in_bands else 1e-5
    results = ([output, *torch.autograd.grad(output, inputs, direction)] for output in (actual, expected))
    torch.testing.assert_close(*results, atol=tolerance, rtol=0)
