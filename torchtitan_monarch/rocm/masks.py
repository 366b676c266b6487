"""Works out which GPUs the device masks leave visible. The environment and the host's GPUs are passed in.

On ROCm the masks stack. ROCR_VISIBLE_DEVICES filters the host's GPUs, and then HIP_VISIBLE_DEVICES,
or else CUDA_VISIBLE_DEVICES, indexes what is left. On CUDA there is only the last of the three.
"""

from collections.abc import Mapping, Sequence

from torchtitan_monarch.errors import ConfigError

ROCR = "ROCR_VISIBLE_DEVICES"
HIP = "HIP_VISIBLE_DEVICES"
CUDA = "CUDA_VISIBLE_DEVICES"
ORDINAL = "GPU_DEVICE_ORDINAL"
VARIABLES = (ROCR, HIP, CUDA, ORDINAL)

# Empty, not unset: torch counts an empty ROCR mask as one GPU unless HIP's is empty too.
NO_DEVICES: Mapping[str, str | None] = {ROCR: "", HIP: "", CUDA: "", ORDINAL: None}


def entries(mask: str) -> list[str]:
    return [entry.strip() for entry in mask.split(",")] if mask.strip() else []


def _position(entry: str, uuids: Sequence[str]) -> int | None:
    if entry.isascii() and entry.isdigit():
        return int(entry) if int(entry) < len(uuids) else None
    if not entry.upper().startswith("GPU-") or len(entry) == len("GPU-"):
        return None
    # Partitions of one card can share a UUID, which then names none of them.
    matches = [index for index, uuid in enumerate(uuids) if uuid.lower().startswith(entry.lower())]
    return matches[0] if len(matches) == 1 else None


def apply_mask(mask: str | None, uuids: Sequence[str], *, skip_repeats: bool = False) -> list[int]:
    """Return the positions in `uuids` that one mask lets through.

    The runtimes stop at the first bad entry.
    """
    if mask is None:
        return list(range(len(uuids)))
    positions: list[int] = []
    for entry in entries(mask):
        position = _position(entry, uuids)
        if position is None or (position in positions and not skip_repeats):
            break
        if position not in positions:
            positions.append(position)
    return positions


def inner_variable(environ: Mapping[str, str]) -> str:
    """Return the name of the variable that HIP applies after ROCR's."""
    return HIP if HIP in environ else CUDA


def is_duplicated(environ: Mapping[str, str]) -> bool:
    """Return whether the same list was written to both layers, as SLURM does.

    That list is meant to apply once.
    """
    inner = environ.get(inner_variable(environ))
    return inner is not None and ROCR in environ and entries(inner) == entries(environ[ROCR])


def visible(platform: str, environ: Mapping[str, str], uuids: Sequence[str]) -> list[str]:
    """Return, for each visible GPU in order, the entry that names the GPU in the outermost mask."""
    if platform == "cuda":
        mask = environ.get(CUDA)
        if mask is None:
            return [str(index) for index in range(len(uuids))]
        if uuids and mask.strip().startswith("MIG-"):
            return entries(mask)[:1]
        # Entries stay as written: CUDA may number the GPUs in another order than `uuids`.
        return entries(mask)[: len(apply_mask(mask, uuids))]
    outer = apply_mask(environ.get(ROCR), uuids)
    mask = None if is_duplicated(environ) else environ.get(inner_variable(environ))
    inner = apply_mask(mask, [uuids[index] for index in outer], skip_repeats=True)
    return [str(outer[index]) for index in inner]


def select(
    platform: str, environ: Mapping[str, str], uuids: Sequence[str], indices: Sequence[int]
) -> dict[str, str | None]:
    """Return the variables to set, or with None to unset, that leave exactly these of the visible GPUs."""
    if not indices:
        return dict(NO_DEVICES)
    names = visible(platform, environ, uuids)
    if len(set(indices)) < len(indices):
        raise ConfigError(f"GPUs {list(indices)} name one GPU twice; give each rank a GPU of its own.")
    if not all(0 <= index < len(names) for index in indices):
        raise ConfigError(
            f"GPUs {list(indices)} are needed, but {len(names)} are visible ({describe(environ)}); "
            "widen the mask or run fewer ranks on this host."
        )
    mask = ",".join(names[index] for index in indices)
    if platform == "cuda":
        return {CUDA: mask}
    # One layer only. ROCR's also keeps the process from opening the other GPUs.
    return {ROCR: mask, HIP: None, CUDA: None, ORDINAL: None}


def describe(environ: Mapping[str, str]) -> str:
    return ", ".join(f'{name}="{environ[name]}"' for name in VARIABLES if name in environ) or "no mask is set"
