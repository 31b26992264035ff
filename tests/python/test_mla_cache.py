import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import quantern
import reference
from schemas import Recorder, assert_schema_and_fake_hold
from tensors import Guarded, activations, assert_same_bits, bits, refuses, strided_copies


def check_write(entries, slots, page_size, pages, scale=None):
    dtype = entries.dtype if scale is None else reference.FP8
    strides = ((page_size + 1) * 576, 576, 1)
    cache = Guarded((pages, page_size, 576), dtype, entries.device, strides)
    expected = bits(cache.tensor).flatten(0, 1).clone()
    quantern.write_mla_cache(
        cache.tensor, entries[:, :512], entries[:, 512:], slots, cache_scale=scale
    )
    kept = (slots >= 0) & (slots < pages * page_size)
    values = entries if scale is None else reference.encode(entries, scale)
    expected[slots[kept]] = bits(values)[kept]
    assert_same_bits(cache.tensor.flatten(0, 1), expected.view(dtype))
    cache.assert_guards_intact()


@settings(max_examples=25)
@given(
    tokens=st.integers(0, 70),
    page_shift=st.integers(0, 7),
    scale=st.sampled_from([None, 1.0, 0.011, 1e-30]),
    index_dtype=st.sampled_from([torch.int32, torch.int64]),
)
def test_any_shape(device, dtype, tokens, page_shift, scale, index_dtype):
    pages = (100 >> page_shift) + 1
    slots = torch.randperm((pages << page_shift) + 20, device=device)[:tokens] - 10
    entries = activations(tokens, 576, device=device, dtype=dtype)
    scale = scale and torch.tensor(scale, device=device)
    check_write(entries, slots.to(index_dtype), 2**page_shift, pages, scale)


def test_far_slots_are_skipped_and_special_values_kept(device):
    entries = activations(5, 576, device=device)
    entries[:, :4] = torch.tensor([torch.nan, torch.inf, -torch.inf, -0.0])
    slots = torch.tensor([2**32, 3, -(2**40), 2**31 + 1, 2**62], device=device)
    check_write(entries, slots, 4, 2)
    check_write(entries, slots, 4, 2, torch.tensor([0.5], device=device))


def test_strided_tokens(device):
    for entries in strided_copies(activations(2, 6, 576, device=device)).values():
        check_write(entries[1], torch.arange(12, device=device)[::2], 16, 1)


def test_schema_and_fake(device):
    cache = torch.zeros(2, 4, 576, dtype=torch.bfloat16, device=device)
    entries = activations(3, 576, device=device).split([512, 64], -1)
    with Recorder() as recorder:
        quantern.write_mla_cache(cache, *entries, torch.arange(3, device=device))
    cache.zero_()
    assert_schema_and_fake_hold(*recorder.calls[0])


@pytest.mark.parametrize(
    ("latent", "rope", "slots", "message"),
    [
        ((3, 576), (3, 64), 3, "latent has shape [3, 576], expected [3, 512]"),
        ((3, 512), (3, 1, 64), 3, "rope has shape [3, 1, 64], expected [3, 64]"),
        ((3, 512), (3, 64), 2, "slots has shape [2], expected [3]"),
    ],
)
def test_refusals(device, latent, rope, slots, message):
    cache = Guarded((2, 4, 576), torch.bfloat16, device)
    values = (activations(*shape, device=device) for shape in (latent, rope))
    with refuses(message):
        quantern.write_mla_cache(cache.tensor, *values, torch.arange(slots, device=device))
    cache.assert_unwritten()
