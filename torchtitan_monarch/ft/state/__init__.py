"""What one rank trains with, under any sync method.

- `tensors.py` has the model's shards, `inner.py` its optimizer, and `backward.py` its gradients' order.
- `trainable.py` and `added_groups.py` follow the weights that a script freezes and unfreezes in mid-run.
- `ledger.py` and `cursor.py` have what belongs to a commit besides tensors.
- `extras.py` has the other small values that a memory copy keeps.
- `digest.py` hashes tensors, on a GPU with `digest_kernel.py`.
"""
