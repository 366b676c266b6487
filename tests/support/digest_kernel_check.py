"""The Triton digest against XXH3 on the host. As a script it uses the CPU, for Triton's interpreter."""

import torch

from torchtitan_monarch.ft.state import digest_kernel
from torchtitan_monarch.ft.state.digest import ROW_BYTES, hash_rows_on_host


def check(device, rows_per_table):
    """The second table is not aligned, and the third stays on the host."""
    generator = torch.Generator().manual_seed(0)
    tables = []
    for number, num_rows in enumerate(rows_per_table):
        offset = 2 * (number == 1)
        table = torch.randint(256, (offset + num_rows * ROW_BYTES,), dtype=torch.uint8, generator=generator)
        tables.append(table.to("cpu" if number == 2 else device)[offset:])
    tables.append(torch.full((ROW_BYTES,), 255, dtype=torch.uint8, device=device))
    found = digest_kernel.hash_rows(tables, device).cpu().numpy().tobytes()
    assert found == hash_rows_on_host([table.cpu() for table in tables])
    assert not len(digest_kernel.hash_rows([], device))


if __name__ == "__main__":
    digest_kernel.TABLES_PER_LAUNCH = 2  # The interpreter is too slow to fill a real launch.
    check(torch.device("cpu"), [2, 1, 1, 1])
