import torch

from manual import examples, run


@torch.no_grad()
def test_the_documented_absorption_equals_transformers(device):
    from transformers import DeepseekV3Config
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

    sizes = {"hidden_size": 256, "q_lora_rank": 64, "num_attention_heads": 20}
    config = DeepseekV3Config(**sizes, num_key_value_heads=20, attn_implementation="eager")
    attention = deepseek.DeepseekV3Attention(config, 0).to(device, torch.float16)
    attention.q_b_proj.weight *= 8  # So that the softmax is far from flat.
    x = torch.randn(2, 45, 256, device=device, dtype=torch.float16)
    positions = torch.arange(45, device=device)
    rotation = deepseek.DeepseekV3RotaryEmbedding(config).to(device)(x, positions[None])

    (example,) = examples("mla.md")
    decode = run(example)["decode"]
    cache = torch.full((6, 16, 576), torch.nan, device=device, dtype=x.dtype)
    table = torch.tensor([[4, 0, 2], [1, 5, 3]], dtype=torch.int32, device=device)
    slots = table[:, positions // 16] * 16 + positions % 16
    steps = []
    for new in positions.split([8, 8, 8, 8, 8, 3, 1, 1]):
        lengths = (new[-1:] + 1).int().expand(2)
        turn = [part[:, new] for part in rotation]
        steps.append(decode(attention, x[:, new], turn, cache, slots[:, new], table, lengths))

    mask = torch.full((45, 45), -torch.inf, device=device).triu(1)[None, None]
    expected = attention.float()(x.float(), [part.float() for part in rotation], mask)[0]
    errors = (torch.cat(steps, 1) - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < 0.004
