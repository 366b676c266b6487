import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.rocm import masks
from torchtitan_monarch.rocm.masks import CUDA, HIP, ROCR

UUIDS = [f"GPU-{index:x}{index:015x}" for index in range(1, 9)]
seeded = settings(derandomize=True, deadline=None, max_examples=200)


def subsets(items, min_size=0):
    return st.lists(st.sampled_from(list(items)), unique=True, min_size=min_size)


@st.composite
def masked_hosts(draw):
    """A platform, its environment, and the GPUs that were meant. The masks are built from the answer."""
    platform = draw(st.sampled_from(["rocm", "cuda"]))
    layers = [CUDA] if platform == "cuda" else [ROCR, draw(st.sampled_from([HIP, CUDA]))]
    meant, environ = list(range(len(UUIDS))), {}
    for variable in layers:
        if draw(st.booleans()):
            positions = draw(subsets(range(len(meant)), min_size=1))
            names = [UUIDS[meant[at]] if draw(st.booleans()) else str(at) for at in positions]
            repeats_outer = ",".join(names) == environ.get(ROCR)
            environ[variable] = ",".join(names)
            meant = meant if repeats_outer else [meant[at] for at in positions]
    return platform, environ, meant


def physical(platform, environ):
    names = masks.visible(platform, environ, UUIDS)
    return [UUIDS.index(name) if name in UUIDS else int(name) for name in names]


def applied(environ, changes):
    return {name: value for name, value in (environ | changes).items() if value is not None}


@seeded
@given(masked_hosts())
def test_stacked_masks_resolve_to_the_gpus_that_were_meant(host):
    platform, environ, meant = host
    assert physical(platform, environ) == meant


@seeded
@given(masked_hosts(), st.data())
def test_selections_compose_as_from_controller_to_replica_to_rank(host, data):
    platform, environ, meant = host
    while meant and len(meant) > data.draw(st.integers(0, 2)):
        indices = data.draw(subsets(range(len(meant))))[: len(meant) - 1]
        environ = applied(environ, masks.select(platform, environ, UUIDS, indices))
        meant = [meant[index] for index in indices]
        assert physical(platform, environ) == meant
        if meant:  # One layer, so that the runtime and torch cannot read it differently.
            assert len(environ) == 1


@seeded
@given(
    st.sampled_from(["rocm", "cuda"]),
    st.dictionaries(st.sampled_from([ROCR, HIP, CUDA]), st.text("0189,- GPU²x")),
)
def test_any_text_leaves_distinct_gpus_that_exist(platform, environ):
    positions = [masks.apply_mask(name, UUIDS) for name in masks.visible(platform, environ, UUIDS)]
    assert all(len(position) == 1 for position in positions)
    assert len({position[0] for position in positions}) == len(positions)


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({ROCR: "1", CUDA: "1"}, [1]),  # As SLURM sets them.
        ({ROCR: "4,6", HIP: "4,6", CUDA: "4,6"}, [4, 6]),
        ({ROCR: "4,6", CUDA: "1"}, [6]),
        ({HIP: "2", CUDA: "3"}, [2]),
        ({ROCR: "1", HIP: "2"}, []),
        ({ROCR: "0,9,1"}, [0]),
        ({ROCR: "0,0,1"}, [0]),
        ({HIP: "0,0,1"}, [0, 1]),
        ({ROCR: "gpu-3,GPU-1"}, [2, 0]),
        ({HIP: "-1"}, []),
        ({ROCR: ""}, []),
    ],
)
def test_rocm_masks(environ, expected):
    assert physical("rocm", environ) == expected


def test_partitions_that_share_a_uuid_are_selected_by_index():
    partitions = [UUIDS[0]] * 4 + [UUIDS[1]] * 4
    assert masks.visible("rocm", {ROCR: UUIDS[1]}, partitions) == []
    assert masks.select("rocm", {ROCR: "4,5,6,7"}, partitions, [2])[ROCR] == "6"


def test_cuda_ignores_amds_variables_and_keeps_a_mig_instance():
    assert physical("cuda", {ROCR: "1", HIP: "0"}) == list(range(8))
    assert masks.select("cuda", {CUDA: "MIG-abc"}, UUIDS, [0]) == {CUDA: "MIG-abc"}


@pytest.mark.parametrize(
    ("indices", "cause"), [([2], '2 are visible.*="4,6"'), ([-1], "visible"), ([0, 0], "twice")]
)
def test_an_impossible_selection_names_the_cause(indices, cause):
    with pytest.raises(ConfigError, match=cause):
        masks.select("rocm", {ROCR: "4,6"}, UUIDS, indices)
