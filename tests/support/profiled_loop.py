"""A script for `launch` that profiles its first steps, and writes the spans of ours to spans-SLOT.json."""

import json
from pathlib import Path

import own_loop
import torch

from torchtitan_monarch import loop

NUM_STEPS = 40
LAST_PROFILED_STEP = 4


def main():
    model = own_loop.make_model(dropout=0.0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    run = loop.Run(model, optimizer, own_loop.make_loader(480), steps=NUM_STEPS)
    all_threads = torch.profiler._ExperimentalConfig(profile_all_threads=True)
    profiler = torch.profiler.profile(experimental_config=all_threads)
    is_profiling = False
    for batch in run:
        if run.step == 1:
            profiler.start()
            is_profiling = True
        elif is_profiling and run.step > LAST_PROFILED_STEP:
            profiler.stop()
            is_profiling = False
            spans = sorted(profiler.events(), key=lambda event: event.time_range.start)
            names = [span.name for span in spans if span.name.startswith("ft::")]
            slot = own_loop.launched.current().context.link.member.slot
            Path(f"spans-{slot}.json").write_text(json.dumps(names))
        optimizer.zero_grad()
        if run.backward(model(*batch)):
            optimizer.step()
        own_loop.wait_for_the_replacement()


if __name__ == "__main__":
    main()
