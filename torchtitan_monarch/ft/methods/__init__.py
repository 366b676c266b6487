"""The sync methods, which decide how replicas combine their work.

- `base.py` has `SyncMethod`, with every hook that the rest of the package calls. Begin there.
- `exact.py`, `local_sgd.py` and `diloco.py` are the methods. `config/sync_methods.py` names them.
- `part.py` is the interface of a method's tensors. `gradients.py` has exact mode's part, and `checksums.py`
  guards that part, on a GPU with `checksum_kernel.py`. `fragment.py` has the part of a method in rounds, and
  on a GPU uses `outer_kernel.py`.
- `shared_state.py` holds a rank's method together with the ledger of its commit.
"""
