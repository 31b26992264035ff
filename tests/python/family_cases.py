"""One layer of each family, as a function of rows of 512 BF16 values."""

import torch

import expert_cases
import quantern
import scaled_cases
import weight_cases
from attention_cases import attention_case
from mla_cases import make_batch
from tensors import activations, weights

WIDTH = 512


def _experts(kind, device):
    layer = expert_cases.random_case(kind, 16, device, WIDTH, 256).layer
    return lambda x: layer(x, *quantern.route(x[:, :16], 4, renormalize=True))


def _mla(heads, fp8, device):
    batch = make_batch([900 if device == "cuda" else 20], device, heads, fp8=fp8)

    def run(x):
        q = torch.cat([x, x[:, :64]], 1)[:, None, None] * batch.q
        lengths = (x[:, 0].abs() * 300).int().clamp(1) % batch.lengths
        tensors = batch.cache, batch.table.expand(len(x), -1), lengths
        return quantern.mla_decode(q, *tensors, 0.05, cache_scale=batch.cache_scale)[0]

    return run


def _attention(device):
    arguments, _ = attention_case([200 if device == "cuda" else 5], 6, 1, 64, device)

    def run(x):
        own = dict(zip("qkv", x.unflatten(1, (8, 64)).split([6, 1, 1], 1), strict=True))
        for name in ("cos", "sin", "lengths", "keys", "values"):
            own[name] = arguments[name].expand(len(x), *arguments[name].shape[1:]).clone()
        return quantern.attention_step(**arguments | own)

    return run


def _weight_only(device, **form):
    packed = weight_cases.random_weight(600, WIDTH, device, **form).packed()
    return lambda x: quantern.weight_only_linear(x, packed)


def _with(op, *operands):
    return lambda x: op(x, *operands)


def _awq(device):
    stored = weight_cases.awq_tensors(weight_cases.random_weight(640, WIDTH, device))
    return _with(quantern.awq_linear, *stored.values())


FAMILIES = {
    "norm": lambda device: _with(quantern.rms_norm, activations(WIDTH, device=device)),
    "block FP8": lambda device: quantern.nn.Fp8BlockLinear.from_quantized(
        *weights(600, WIDTH, device)
    ),
    "FP8": lambda device: scaled_cases.random_layer(600, WIDTH, device, "fp8"),
    "INT8": lambda device: scaled_cases.random_layer(600, WIDTH, device, "int8 zero points"),
    "BF16": lambda device: _with(quantern.linear, activations(600, WIDTH, device=device)),
    "4-bit": _weight_only,
    "act-order": lambda device: _weight_only(device, act_order=True, group_size=32),
    "8-bit": lambda device: _weight_only(device, code="int8", group_size=-1, zero_points=False),
    "AWQ": _awq,
    **{f"{k} experts": lambda device, k=k: _experts(k, device) for k in expert_cases.FORMATS},
    "MLA": lambda device: _mla(16, True, device),
    "wide MLA": lambda device: _mla(40, False, device),
    "attention": _attention,
}
