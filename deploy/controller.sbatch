#!/bin/bash
# Runs the controller as a SLURM job of its own:
#   sbatch --partition=cpu --time=7-00 deploy/controller.sbatch job.toml [--section.key VALUE ...]
# Near its time limit it has the replicas save. It then queues again, and resumes.
# scancel --batch --signal=INT JOB saves and stops for good. PYTHON names the interpreter.
#SBATCH --job-name=titan-controller
#SBATCH --cpus-per-task=2
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

"${PYTHON:-python3}" -m torchtitan_monarch train "$@" &
controller=$!
again=false
trap 'again=true; kill -USR1 $controller' USR1
trap 'kill -TERM $controller' INT
trap : TERM # SLURM sends it to the controller too, and a second signal would stop it without a save.

# A trap interrupts `wait`, which then reports a signal instead of the controller's status.
while kill -0 $controller 2>/dev/null; do wait $controller; done
wait $controller
status=$?
if $again && [ $status = 75 ]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit $status
