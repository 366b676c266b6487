"""Scripts under `launch`, in real jobs."""

import json
import os
import runpy
import shutil
import signal
import sys
from pathlib import Path

import own_loop
import torch
from audit import audit_script
from jobs import SHORT_LOCAL_SGD_ROUNDS, fault, mean_loss, read_weights
from operating import command, wait_for_work

from torchtitan_monarch.ft.protocol import spans

EXAMPLE = Path(__file__).parents[2] / "examples" / "plain_loop.py"


def data_of(commits):
    return [spans.Span(*span) for commit in commits for event in commit.values() for span in event["data"]]


def test_the_example_heals_from_a_kill_with_no_torchtitan_and_resumes(new_job, tmp_path):
    job = new_job()
    script = Path(shutil.copy(EXAMPLE, job.folder))
    (tmp_path / "without").mkdir()
    (tmp_path / "without" / "torchtitan.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    usual_path = job.environment["PYTHONPATH"]
    job.environment["PYTHONPATH"] = f"{tmp_path / 'without'}{os.pathsep}{usual_path}"
    job.launch(script, "--steps", 100_000, "--save", "weights.pt")
    wait_for_work(job, [0, 1])
    script.write_text("raise SystemExit('a restart must not see this edit')")
    os.kill(json.loads(command(job, "status", "--json"))["replicas"][1]["pids"][0], signal.SIGKILL)
    assert job.wait_for("replica_rejoined", replica=1)["attempt"] == 1
    wait_for_work(job, [0, 1])
    job.wait_for("step", lambda event: event["step"] >= 20)  # The loss needs steps in which to fall.
    assert "/100000" in command(job, "status")
    command(job, "stop")
    job.finish(75)
    assert not (tmp_path / "imported").exists()
    assert not (job.folder / "weights.pt").exists(), "the code after the loop ran after a stop"

    job.environment["PYTHONPATH"] = usual_path
    steps = job.events("job_finished")[0]["step"] + 10
    job.launch(EXAMPLE, "--steps", steps, "--save", "weights.pt", flags=["--fault_tolerance.num_replicas=1"])
    job.finish()
    commits = audit_script(job, 256)
    assert commits[-1][0]["step"] == steps
    assert [event["replica"] for event in job.events("replica_failed")] == [1]
    assert not job.events("job_restarted")
    assert mean_loss(job.events("step")[-2:]) < mean_loss(job.events("step")[:2]) - 1
    assert all(event["tokens_per_second"] > 0 and event["loss_tokens"] > 0 for event in job.events("step"))
    saved = torch.load(job.folder / "weights.pt")
    torch.testing.assert_close(dict(saved), read_weights(job.checkpoint(steps)), rtol=0, atol=0)
    assert "It guesses" in command(job, "logs")


def test_one_replica_in_exact_mode_and_plain_python_reach_the_weights_of_a_plain_loop(new_job, monkeypatch):
    model, loader = own_loop.make_model(dropout=0.2), own_loop.make_loader(480)
    optimizer, scheduler = own_loop.make_optimizer(model, 40)
    for number, batch in enumerate(loader, 1):
        (model(*batch) / 3).backward()
        if number % 3 == 0:
            torch.nn.utils.clip_grad_norm_(model.parameters(), own_loop.MAX_NORM)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

    # The only replica raises, and its replacement goes on from the checkpoint that it leaves.
    chaos = {"enable": True, "faults": [fault("exception", 0, 17)]}
    job = new_job(fault_tolerance={"num_replicas": 1}, chaos=chaos)
    arguments = ["--samples", "480", "--accumulation", "3", "--dropout", "0.2", "--save"]
    job.launch(own_loop.__file__, *arguments, "launched.pt").finish()
    assert [event["step"] for event in job.events("restored")] == [0, 16]
    assert [event["step"] for event in job.events("validation")] == list(range(5, 41, 5))
    audit_script(job, own_loop.BATCH_SIZE)

    monkeypatch.setattr(sys, "argv", ["own_loop.py", *arguments, str(job.folder / "alone.pt")])
    runpy.run_path(own_loop.__file__, run_name="__main__")
    for name in ("launched.pt", "alone.pt"):
        torch.testing.assert_close(torch.load(job.folder / name), model.state_dict(), rtol=0, atol=0)

    # Run again, it trains no more. Its code after the loop does run, and finds its file there already.
    num_commits = len(job.events("commit"))
    job.launch(own_loop.__file__, *arguments, "launched.pt", flags=["--chaos.no-enable"]).finish(1)
    assert len(job.events("commit")) == num_commits
    last = job.events("job_finished")[-1]
    assert "Training is complete" in last["detail"] and "FileExistsError" in last["detail"]


def test_fsdp_replicas_heal_and_take_the_steps_that_one_process_would(new_job):
    """The last pass has 3 rows, so one rank has none."""
    num_samples, per_pass = 8 * 40 + 3, 2 * own_loop.BATCH_SIZE
    chaos = {"enable": True, "faults": [fault("kill", 1, 4)]}
    job = new_job(monarch={"procs_per_host": 2}, chaos=chaos)
    job.launch(own_loop.__file__, "--samples", num_samples, "--fsdp", "--save", "weights.pt").finish()
    commits = audit_script(job, per_pass)
    assert spans.joined(sorted(data_of(commits))) == (spans.Span(0, 0, num_samples),)
    assert len(job.events("replica_rejoined")) == 1 and len(commits[-1]) == 2
    assert not job.events("state_corrupt") and not job.events("warning")

    model, dataset = own_loop.make_model(0.0), own_loop.make_loader(num_samples).dataset
    optimizer, scheduler = own_loop.make_optimizer(model, 41)
    rates = []
    for _ in range(41):
        rates.append({key: optimizer.param_groups[0][key] for key in ("lr", "betas")})
        optimizer.step(), scheduler.step()
    num_done = 0
    for data in filter(None, (data_of([commit]) for commit in commits)):
        optimizer.param_groups[0].update(rates[num_done // per_pass])
        for span in data:
            for start in range(span.start, span.end, own_loop.BATCH_SIZE):
                batch = dataset[start : min(start + own_loop.BATCH_SIZE, span.end)]
                (model(*batch) * len(batch[1]) / spans.size(data)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), own_loop.MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        num_done += spans.size(data)
    saved = torch.load(job.folder / "weights.pt")
    for name, weight in model.named_parameters():
        torch.testing.assert_close(saved[name], weight, rtol=0, atol=1e-4)


ENDS_EARLY = """
import os, torch
from torchtitan_monarch import loop
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters())
run = loop.Run(model, optimizer, torch.utils.data.DataLoader(torch.ones(8, 2), 2), steps=10**6)
for batch in run:
    if run.backward(model(batch).mean()):
        optimizer.step()
    if run.step == 6:
        run.finish()
record = open("record", "a")
if record.tell() == 0:
    print("dies", file=record, flush=True)
    os.kill(os.getpid(), 9)
record.write(str(model.weight.sum().item()))
"""


def test_another_replica_runs_the_code_after_the_loop_if_the_first_dies(new_job):
    job = new_job(fault_tolerance=SHORT_LOCAL_SGD_ROUNDS)
    (job.folder / "a.py").write_text(ENDS_EARLY)
    job.launch("a.py").finish()
    step = audit_script(job, 2)[-1][0]["step"]
    assert 6 < step < 12
    weights = read_weights(job.checkpoint(step))["weight"]
    assert (job.folder / "record").read_text() == f"dies\n{weights.sum().item()}"
