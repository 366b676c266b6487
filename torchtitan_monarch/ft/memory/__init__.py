"""Memory copies: a rank's state at a commit, kept in host memory that outlives the rank.

| File | Holds |
|---|---|
| `layout.py` | What a copy consists of, and its digest |
| `taking.py`, `taken.py`, `pacing.py` | A rank's copies: when it takes one, and what becomes of it |
| `contents.py`, `copying.py`, `lanes.py`, `buffers.py` | The tensors, and their way to the buffer |
| `restoring.py` | A copy on its way back into a replica |
| `client.py` | What a rank asks of its host's copy store |
| `server.py`, `store.py` | The store: its socket for ranks; its link to the roster and to other hosts |
| `buffer_table.py`, `budget.py` | The store's memory, and how much it may take |
| `partners.py`, `transfer.py`, `over_rdma.py` | Parts on their way to another host |
| `parts.py`, `wire.py` | What ranks and stores both handle, and their messages |
| `spill.py` | A copy on its way to disk, with no replica left |

A store imports no torch, except to use RDMA.
"""
