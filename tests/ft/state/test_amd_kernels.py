"""Triton compiles for any GPU with no device, so what AMD's compiler would refuse is found here."""

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from torchtitan_monarch.ft.methods import outer_kernel
from torchtitan_monarch.ft.state import digest_kernel

pytestmark = pytest.mark.parametrize("architecture", ["gfx90a", "gfx942", "gfx950"])

# Between them, they take each branch of the kernel and each type that a buffer can have.
OUTER_STEPS = [
    ({"weights_ptr": "*bf16", "average_ptr": "*bf16", "sent_ptr": "*bf16"}, True, True),
    ({"weights_ptr": "*fp32", "average_ptr": "*fp16", "sent_ptr": "*fp16"}, True, False),
    ({"weights_ptr": "*fp32", "average_ptr": "*fp32"}, False, False),
]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


def assembly(kernel, architecture, types, constants, **options):
    """As a launch compiles it: an argument of None is a constant, and a tensor is aligned to 16 bytes."""
    signature = {name: types.get(name, "constexpr") for name in kernel.arg_names}
    constants = {name: constants.get(name) for name in kernel.arg_names if name not in types}
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, (name, kind) in enumerate(signature.items())
        if kind.startswith("*") and name not in kernel.do_not_specialize
    }
    source = ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, target=GPUTarget("hip", architecture, 64), options=options)
    assert compiled.asm["hsaco"].startswith(b"\x7fELF")
    assert architecture in compiled.asm["amdgcn"]
    return compiled.asm["amdgcn"]


def test_the_outer_step_compiles(architecture):
    for buffers, has_momentum, is_nesterov in OUTER_STEPS:
        types = {"anchor_ptr": "*fp32", "count": "i32", "lr": "fp32", "beta": "fp32", **buffers}
        types |= {"lookahead": "fp32"}
        types |= {"momentum_ptr": "*fp32"} if has_momentum else {}
        constants = {"HAS_MOMENTUM": has_momentum, "NESTEROV": is_nesterov, "HAS_SENT": "sent_ptr" in types}
        text = assembly(outer_kernel._kernel, architecture, types, constants | {"BLOCK": outer_kernel._BLOCK})
        assert ".vgpr_spill_count: 0" in text


def test_the_digest_compiles(architecture):
    types = {"index_ptr": "*i64", "constants_ptr": "*u64", "hashes_ptr": "*u64"}
    constants = {"NUM_TABLES": digest_kernel.TABLES_PER_LAUNCH, "ROW_BYTES": digest_kernel.ROW_BYTES}
    assert ".vgpr_spill_count: 0" in assembly(
        digest_kernel.kernel, architecture, types, constants, num_warps=1
    )
