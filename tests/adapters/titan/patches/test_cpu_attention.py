import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from torchtitan_monarch.adapters.titan.patches import cpu_attention


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("with_score_mod", [False, True])
def test_cpu_attention_matches_flex_attention(with_score_mod):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(2, heads, 8, 16, generator=generator) for heads in (4, 2, 2))
    document = torch.tensor([[0, 0, 0, 1, 1, 1, 1, 2], [0] * 8])

    def mask_mod(b, h, q_index, kv_index):
        return (q_index >= kv_index) & (document[b, q_index] == document[b, kv_index])

    score_mod = (lambda score, b, h, q_index, kv_index: score - h * kv_index) if with_score_mod else None
    options = {"score_mod": score_mod, "scale": None, "enable_gqa": True}
    options["return_aux"] = AuxRequest(lse=with_score_mod)
    expected, expected_aux = flex_attention(
        q, k, v, block_mask=create_block_mask(mask_mod, 2, None, 8, 8, device="cpu"), **options
    )
    actual, aux = cpu_attention.attend(
        q, k, v, block_mask=cpu_attention.create_block_mask(mask_mod, 2, None, 8, 8), **options
    )
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(aux.lse, expected_aux.lse)


@pytest.mark.parametrize("lengths", [(4, 4, 4), (1, 3, 2, 2, 4), (5, 7), (12,)])
def test_attention_by_rows_is_dense_attention(lengths):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(1, heads, 12, 16, generator=generator) for heads in (4, 2, 2))
    document = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    mask = cpu_attention.create_block_mask(
        lambda b, h, query, key: (query >= key) & (document[query] == document[key]), 1, None, 12, 12
    )
    options = {"score_mod": None, "scale": None, "enable_gqa": True, "return_aux": AuxRequest()}
    actual, expected = (
        attend(q, k, v, block_mask=mask, **options)[0]
        for attend in (cpu_attention.attend_by_rows, cpu_attention.attend)
    )
    torch.testing.assert_close(actual, expected)
