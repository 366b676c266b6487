"""All that a run keeps on disk, and the code that reads and writes it. Nothing here knows of a live replica.

    schemas.py          The keys of every stored record. cursors.py has those of a place in the data.
    loader_state.py     The saved states of our two dataloaders.
    events.py           The events of events.jsonl.
    upgrade.py          Turns what older releases stored into today's schemas.
    settings.py         A job's checkpoint settings, in the same words for every framework.
    files.py            Durable writes, checksums, and storage calls that can be given up on.
    folders.py          A checkpoint folder: its checkpoints, the claims of epochs, and writers' drafts.
    lineage.py          Which checkpoints are the run's present history. rollback.py changes that.
    tensors.py          Reads whole tensors from a checkpoint, in one process.
    exports.py          The `export` command's output. descriptions.py has the model's config for it.
    run_folder.py       The run's identity. control_folder.py has the operators' requests.

Only tensors.py imports torch as it is imported, so the command line and the controller can use the rest.
This file imports nothing, because the log relay loads run_folder.py without site-packages.
"""
