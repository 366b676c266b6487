"""A script for `launch` that profiles its start, and writes the spans of ours to spans-SLOT-ATTEMPT.json.

A first attempt's profile has three rounds and a save. A replacement's has its heal.
"""

import json
import threading
from pathlib import Path

import own_loop
import torch
from pacing import wait_for_replacements

from torchtitan_monarch import loop
from torchtitan_monarch.adapters.pytorch import launched

NUM_STEPS = 40
ROUND_STEPS = 4
SAVED_STEP = 2 * ROUND_STEPS
# The commit after a save confirms it.
LAST_PROFILED_STEP = SAVED_STEP + ROUND_STEPS


def wait_for_the_save():
    for thread in threading.enumerate():
        if thread.name == "checkpoint":
            thread.join()


def write_spans(profiler):
    spans = sorted(profiler.events(), key=lambda event: event.time_range.start)
    names = [span.name for span in spans if span.name.startswith("ft::")]
    member = launched.current().context.link.member
    Path(f"spans-{member.slot}-{member.attempt}.json").write_text(json.dumps(names))


def main():
    model = own_loop.make_model(dropout=0.0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    run = loop.Run(model, optimizer, own_loop.make_loader(480), steps=NUM_STEPS)
    all_threads = torch.profiler._ExperimentalConfig(profile_all_threads=True)
    profiler = torch.profiler.profile(experimental_config=all_threads)
    profiler.start()
    is_profiling = True
    for batch in run:
        if is_profiling and run.step > LAST_PROFILED_STEP:
            if run.step == LAST_PROFILED_STEP + 1:
                wait_for_the_save()
            profiler.stop()
            is_profiling = False
            write_spans(profiler)
        optimizer.zero_grad()
        if run.backward(model(*batch)):
            optimizer.step()
        if run.step == 1:
            run.validate(lambda: 0.0)
        wait_for_replacements()


if __name__ == "__main__":
    main()
