"""Saves a live replica's commit, and restores a replica from a checkpoint. `store/` has what is on disk.

A save is told by `Checkpointer.snapshot` in checkpointer.py:

    staging.py          Checks the state, and gets it into host memory, unless a memory copy has it there.
    contents.py         Which values go under which key.
    dcp_form.py         Those values, in the ordinary form. block_form.py has the form for a stuck trainer.
    record.py           What each rank stores besides tensors.
    writer.py           Writes the copy into a draft, publishes the draft, and prunes.
    spill_plan.py       What a copy store needs to save a memory copy by itself.

A restore is told by `_restore_from_disk` in restore.py:

    loading.py          Reads one sound checkpoint into the replica.
    compatibility.py    What may differ between the job and the checkpoint.
    fusing.py           Reads weights that another version of the framework had in other pieces.

interfaces.py has all that this package needs of a replica and its trainer.
"""
