"""An operator's commands, which reach a job as files in its run folder. Nothing here imports torch."""
