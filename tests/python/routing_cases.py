"""The router in float64."""

import torch

import quantern


def assert_routing(
    logits,
    top_k,
    scoring="softmax",
    renormalize=False,
    bias=None,
    groups=1,
    top_groups=1,
    scale=1.0,
):
    """Where FP32 cannot tell two experts or groups apart, either may win."""
    options = {
        "renormalize": renormalize,
        "groups": groups,
        "top_groups": top_groups,
        "scale": scale,
    }
    ids, weights = quantern.route(logits, top_k, scoring=scoring, bias=bias, **options)
    assert (ids.dtype, weights.dtype) == (torch.int32, torch.float32)
    scores = logits.double().softmax(-1) if scoring == "softmax" else logits.double().sigmoid()
    merits = logits.double() if bias is None else scores + bias
    grouped = merits.unflatten(-1, (groups, -1))
    best = 1 if bias is None else min(2, grouped.shape[-1])
    ranked, order = grouped.topk(best).values.sum(-1).sort(descending=True, stable=True)
    merits = grouped.masked_fill(order.argsort()[..., None] >= top_groups, -torch.inf).flatten(-2)
    clear = torch.ones_like(ids[:, 0], dtype=torch.bool)
    if top_groups < groups and bias is not None:
        clear = ranked[:, top_groups - 1] - ranked[:, top_groups] > 1e-6
    assert clear.float().mean() > 0.5
    expected = merits.sort(descending=True, stable=True)
    if bias is None:
        assert torch.equal(ids.long(), expected.indices[:, :top_k])
    assert (ids.sort().values.diff() > 0).all()
    chosen = merits.gather(1, ids.long())
    torch.testing.assert_close(chosen[clear], expected.values[clear, :top_k], rtol=0, atol=1e-6)
    chosen = scores.gather(1, ids.long())
    chosen = chosen / chosen.sum(-1, keepdim=True) if renormalize else chosen
    torch.testing.assert_close(weights.double(), scale * chosen, rtol=4e-6, atol=0)
