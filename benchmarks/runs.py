"""Starts real jobs for the benchmarks, and follows them through `events.jsonl`."""

import argparse
import contextlib
import importlib.util
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, Self, TypeVar

import psutil
import tomli_w

Event = dict[str, Any]
C = TypeVar("C")
R = TypeVar("R")

HERE = Path(__file__).parent
CONFIGS = HERE / "configs"
TRAIN = [sys.executable, "-m", "torchtitan_monarch", "train"]
ON_CPU = {"GPU_PLATFORM": "cpu", "OMP_NUM_THREADS": "1"}
EXACT = ["--fault_tolerance.semi_sync_method=none"]
DILOCO = ["--fault_tolerance.semi_sync_method=diloco"]
METHODS = {"exact": EXACT, "diloco": DILOCO, "local_sgd": ["--fault_tolerance.semi_sync_method=local_sgd"]}
DILOCO_UNDER_WAY = [*DILOCO, "--fault_tolerance.outer_lr=0.7"]
"""The fixed outer rule has rounds of full length from the first step, as a run that is under way has."""

ISOLATED_FAILURES = [
    "--monarch.restart_backoff_seconds=0",
    "--monarch.max_restarts=1000",
    "--monarch.max_host_failures=1000",
]
"""Each failure is treated as a first one, although a benchmark's come too close together for that."""

_PATIENCE_SECONDS = 900.0


def parser(description: str | None, name: str) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description, epilog="Other flags go to every job.")
    default = f"outputs/benchmarks/{name}"
    result.add_argument("--out", type=lambda text: Path(text).absolute(), default=default, help="for runs")
    return result


class Run:
    """A run folder and the processes that write to it. They end with the `with` block."""

    def __init__(self, folder: Path, environment: dict[str, str] | None = None) -> None:
        self.folder = folder
        self.events: list[Event] = []
        self.processes: list[subprocess.Popen[bytes]] = []
        recipes = os.pathsep.join(filter(None, [str(HERE.absolute()), os.environ.get("PYTHONPATH")]))
        self._environment = {**os.environ, "PYTHONPATH": recipes, **(environment or {})}
        if (folder / "output.log").exists():
            shutil.rmtree(folder)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "events.jsonl").touch(exist_ok=False)
        self._log = (folder / "events.jsonl").open("rb")
        self._partial = b""
        self.started_at = time.time()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.end()
        self._log.close()

    def end(self) -> None:
        """Kill the run's processes, and all that they have started."""
        victims = []
        for process in self.processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.poll() is None:
                    victims += [found := psutil.Process(process.pid), *found.children(recursive=True)]
        for victim in victims:
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.kill()
        psutil.wait_procs(victims, timeout=30)
        self.poll()

    def spawn(self, command: Sequence[object], **environment: str) -> subprocess.Popen[bytes]:
        with (self.folder / "output.log").open("ab") as output:
            process = subprocess.Popen(
                list(map(str, command)),
                env={**self._environment, **environment},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self.processes.append(process)
        return process

    def train(self, config: Path, *flags: object) -> subprocess.Popen[bytes]:
        return self.spawn([*TRAIN, config, "--dump_folder", self.folder, *flags])

    def poll(self) -> None:
        *lines, self._partial = (self._partial + self._log.read()).split(b"\n")
        self.events += [json.loads(line) for line in lines if line]

    def select(self, name: str, **fields: Any) -> list[Event]:
        wanted = {"event": name, **fields}.items()
        return [event for event in self.events if all(event.get(key) == value for key, value in wanted)]

    def wait_for(self, name: str, where: Callable[[Event], bool] = lambda _: True, **fields: Any) -> Event:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            has_ended = all(process.poll() is not None for process in self.processes)
            self.poll()
            if found := next(filter(where, self.select(name, **fields)), None):
                return found
            if has_ended or time.monotonic() > deadline:
                raise RuntimeError(f"No {name} event came; see {self.folder / 'output.log'}.")
            time.sleep(0.02)

    def favour_controller(self, num_replicas: int) -> None:
        """Lower the replicas' priority. On a cluster the controller does not share their cores."""
        self.wait_for("replica_started", replica=num_replicas - 1)
        for pid in (pid for event in self.select("replica_started") for pid in event["pids"]):
            with contextlib.suppress(OSError):  # Where the kernel shares the cores out by session.
                Path(f"/proc/{pid}/autogroup").write_text("10")
                time.sleep(0.1)  # It lets a user do this ten times a second.
            for thread in psutil.Process(pid).threads():
                with contextlib.suppress(ProcessLookupError):
                    os.setpriority(os.PRIO_PROCESS, thread.id, 10)

    def finish(self) -> None:
        if any([process.wait() for process in self.processes]):
            raise RuntimeError(f"The job failed; see {self.folder / 'output.log'}.")
        self.poll()


def side_by_side(function: Callable[[C], R], cases: Iterable[C], num_jobs: int) -> dict[C, Future[R]]:
    """Call the function on each case, that many at a time. An interrupt starts no further case."""
    pool = ThreadPoolExecutor(num_jobs)
    try:
        futures = {case: pool.submit(function, case) for case in cases}
        wait(futures.values())
    finally:
        pool.shutdown(cancel_futures=True)
    return futures


def with_faults(config: Path, folder: Path, faults: Iterable[tuple[str, int, int]]) -> Path:
    """Write a config in `folder` that adds faults to `config`. A fault is a kind, a replica and a step."""
    listed = [{"kind": kind, "replica": replica, "step": step} for kind, replica, step in faults]
    tables = {"base": {"config": str(config.absolute())}, "chaos": {"enable": bool(listed), "faults": listed}}
    path = folder / "with_faults.toml"
    path.write_text(tomli_w.dumps(tables))
    return path


def source_documents(num_documents: int, num_characters: int) -> list[str]:
    """Return PyTorch's Python sources, which are about 40 MB, as shuffled documents of one length."""
    torch = importlib.util.find_spec("torch")
    assert torch is not None and torch.origin is not None
    files = sorted(Path(torch.origin).parent.rglob("*.py"))
    text = "".join(file.read_text("ascii", errors="ignore") for file in files)
    starts = range(0, len(text) - num_characters, num_characters)
    chosen = random.Random(0).sample(starts, min(num_documents, len(starts)))
    return [text[start : start + num_characters] for start in chosen]


def write_documents(path: Path, documents: list[str]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    return path


def long_documents(folder: Path) -> str:
    """Write 8 MB of text on which all steps cost about the same, and return the flag that trains on it."""
    return f"--dataloader.dataset_path={write_documents(folder / 'text.jsonl', source_documents(1000, 8192))}"


def spread(values: Iterable[float], form: str, unit: str = "") -> str:
    """Return the median, and the range if there is one."""
    ordered = sorted(values)
    if not ordered:
        return ""
    median = f"{statistics.median(ordered):{form}} {unit}".strip()
    low = f"{ordered[0]:{form}}"
    high = f"{ordered[-1]:{form}}"
    return median if low == high else f"{median} ({low} to {high})"


def print_table(columns: dict[str, dict[str, str]]) -> None:
    """Markdown, with a column for each key."""
    labels = list(dict.fromkeys(label for column in columns.values() for label in column))
    rows = [["", *columns], *([label, *(c.get(label, "") for c in columns.values())] for label in labels)]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    for row in rows:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |")
    print(flush=True)
