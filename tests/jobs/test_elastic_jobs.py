"""Real jobs that change their size, audited by what their model has been fed."""

import itertools
import json
import time

import pytest
from audit import lineage
from jobs import SHORT_LOCAL_SGD_ROUNDS, SHORT_ROUNDS
from operating import command
from tally_recipe import ROWS, SEQ_LEN, samples_by_count, set_limit, write_data
from votes import is_in_next_quorum

# A kill must find work that no commit has yet.
KINDS = {
    "indexed": {"max_epochs": 1},
    "stream": SHORT_ROUNDS | {"shard_turn_steps": 8},
    "own_loader": SHORT_LOCAL_SGD_ROUNDS | {"shard_turn_steps": 8},
}


def new_tally_job(new_job, kind, num_samples, **tables):
    if kind == "own_loader":
        tables["dataloader"] = {"num_samples": num_samples}
    tables = {"training": {"steps": 1000}} | tables
    job = new_job(base={"module": "tally_recipe", "config": kind}, num_samples=num_samples, **tables)
    write_data(job.folder, num_samples)
    return job


def assert_each_sample_once(job):
    end = job.events("job_finished")[-1]
    assert end["status"] == "completed"
    assert samples_by_count(job.checkpoint(end["step"])) == ([], [])


def assert_no_loader_is_built_to_read_on(job, num_commits):
    """A replica may need a build to change shards or go back. How often it must depends on who joins when."""
    num_checked = 0
    for path in job.folder.glob("steps-*.jsonl"):
        for before, step in itertools.pairwise(map(json.loads, path.read_text().splitlines())):
            was_rewound = step["num_fed"] != before["num_fed"] + 1
            if not was_rewound and step["shard"] == before["shard"] and step["batch"] > before["batch"]:
                assert step["builds"] == before["builds"], (before, step)
                num_checked += 1
    assert num_checked > num_commits


class Operator:
    """Lets the job train a round at a time, so that its data lasts however slowly replicas start."""

    def __init__(self, job, round_steps):
        self.job, self.round_steps, self.limit = job, round_steps, 0
        set_limit(job, 0)

    def train_a_round(self):
        self.limit += self.round_steps
        set_limit(self.job, self.limit)
        return self.job.wait_for("commit", step=self.limit)

    def train_until_all_work(self, slots):
        for slot in slots:
            self.wait_for_vote(slot)
        commit = self.train_a_round()
        while commit["participants"] != slots or not all(commit["participant_steps"]):
            commit = self.train_a_round()

    def wait_for_vote(self, slot):
        """A round before that would only use up the data."""
        job = self.job
        job.wait_for("replica_started", lambda _: is_in_next_quorum(job.run_dir, job.events(), slot))

    def scale(self, size):
        command(self.job, "scale", size)
        self.train_until_all_work(list(range(size)))

    def kill(self, slot, size):
        """It dies with work that is not committed, and the others commit without it."""
        num_failures = len(self.job.events("replica_failed"))
        self.job.signal_replica(slot)
        while len(self.job.events("replica_failed")) == num_failures:
            time.sleep(0.05)
        self.train_a_round()
        self.train_until_all_work(list(range(size)))

    def stop(self):
        command(self.job, "stop")
        (self.job.folder / "limit").unlink()
        self.limit = self.job.finish(75).events("job_finished")[-1]["step"]
        set_limit(self.job, self.limit)


# The own loader is torchdata's, which only TorchTitan 0.3 brings.
@pytest.mark.parametrize("kind", ["indexed", "stream", pytest.param("own_loader", marks=pytest.mark.titan03)])
def test_every_sample_is_trained_on_once_while_the_job_grows_shrinks_and_resumes(new_job, kind):
    is_per_step = kind == "indexed"
    training = {"steps": 1000, "global_batch_size": 4 * ROWS if is_per_step else -1}
    num_samples = 1000 if kind == "stream" else 1003  # The text loader drops a last partial batch.
    job = new_tally_job(new_job, kind, num_samples, fault_tolerance=KINDS[kind], training=training)
    operator = Operator(job, 1 if is_per_step else 4)
    job.start()
    operator.train_until_all_work([0, 1])
    operator.scale(4)
    operator.kill(0, size=4)
    operator.scale(1)
    for _ in range(4):
        operator.train_a_round()
    operator.scale(3)
    operator.kill(2, size=3)
    operator.stop()
    job.start("--fault_tolerance.num_replicas=1" if kind == "stream" else "--fault_tolerance.num_replicas=4")
    (job.folder / "limit").unlink()
    job.finish()

    assert_each_sample_once(job)
    commits = lineage(job.events())
    assert len(job.events("replica_failed")) == 2 and not job.events("job_restarted")
    assert next(iter(commits[-1].values()))["total_tokens"] == num_samples * SEQ_LEN
    if is_per_step:
        totals = [0, *(next(iter(commit.values()))["total_tokens"] for commit in commits)]
        batches = [(after - before) // SEQ_LEN for before, after in itertools.pairwise(totals)]
        assert batches == [4 * ROWS] * (num_samples // (4 * ROWS)) + [num_samples % (4 * ROWS)]
        assert "only the speed changes" in job.events("job_resized")[0]["detail"]
    if kind == "own_loader":
        assert_no_loader_is_built_to_read_on(job, num_commits=len(commits))


def test_a_finite_stream_in_exact_mode_resumes_with_another_batch_and_says_so(new_job):
    job = new_tally_job(new_job, "stream", 72, training={"steps": 2})
    job.start().finish()
    job.start("--training.steps=1000", "--fault_tolerance.num_replicas=3").finish()

    assert_each_sample_once(job)
    totals = [next(iter(commit.values()))["total_tokens"] // SEQ_LEN for commit in lineage(job.events())]
    assert totals[:5] == [8, 16, 28, 40, 52] and totals[-1] == 72
    assert any("was that of 2 replica(s), and is now that of 3" in e["detail"] for e in job.events("note"))


@pytest.mark.main
def test_a_plain_run_of_a_stream_goes_on_in_replicas_and_a_stop_commits_every_fragment(new_job):
    rounds = {"semi_sync_method": "local_sgd", "sync_steps": 8, "num_fragments": 2, "sync_delay_steps": 1}
    job = new_tally_job(new_job, "hub_stream", 248, fault_tolerance=rounds)
    job.start_stock("--training.steps=8").finish()
    unread, repeated = samples_by_count(job.checkpoint(8))
    assert (len(unread), repeated) == (248 - 8 * ROWS, [])

    # The tally is in the first fragment, and the stop is heard at the second one's sync.
    set_limit(job, 12)
    job.start().wait_for("commit", step=12)
    command(job, "stop")
    (job.folder / "limit").unlink()
    job.finish(75)
    assert [(e["step"], e["fragments"]) for e in job.events("commit", replica=1)[-2:]] == [
        (16, [1]),
        (17, [0, 1]),
    ]

    job.start("--fault_tolerance.num_replicas=1").finish()
    assert_each_sample_once(job)


@pytest.mark.titan03
def test_ranks_whose_data_ends_at_different_steps_train_on_all_of_it(new_job):
    job = new_tally_job(
        new_job,
        "own_loader",
        200,
        training={"steps": 1000, "global_batch_size": 3 * 2 * ROWS},
        fault_tolerance=SHORT_ROUNDS | {"num_replicas": 1},  # One rank's data ends within a round.
        monarch={"procs_per_host": 2},
        checkpoint={"exclude_from_loading": ["dataloader"]},
    )
    # The first rank has no data left by then. The exclusion is not for the run's own checkpoints.
    set_limit(job, 4)
    job.start().wait_for("commit", step=4)
    command(job, "stop")
    (job.folder / "limit").unlink()
    assert job.finish(75).events("job_finished")[0]["step"] == 8
    job.start().finish()
    assert_each_sample_once(job)
    assert any("has been applied already" in note["detail"] for note in job.events("note"))


def test_a_job_that_loses_a_replica_takes_more_steps_to_its_tokens_and_its_rate_follows_them(new_job):
    job = new_tally_job(
        new_job,
        "indexed",
        400,
        fault_tolerance={"max_tokens": 20 * 2 * ROWS * SEQ_LEN, "enable_constant_global_batch": False},
        lr_scheduler={"warmup_steps": 2, "decay_ratio": 0.9, "min_lr_factor": 0.0},
        dataloader={"shuffle": False},
        metrics={"log_freq": 1},
        validator={"enable": True, "freq": 1000, "steps": 1},
    )
    operator = Operator(job, 8)
    job.start()
    operator.train_until_all_work([0, 1])
    command(job, "scale", 1)
    (job.folder / "limit").unlink()
    last = job.finish().events("commit")[-1]

    assert last["total_tokens"] == 20 * 2 * ROWS * SEQ_LEN and 28 <= last["step"] == last["end_step"]
    held_out = [49, 99, 149]
    assert samples_by_count(job.checkpoint(last["step"])) == ([*held_out, *range(160 + 3, 400)], [])
    assert job.events("validation")[-1]["step"] == last["step"]
    rates = [event["lr"] for event in job.events("step", replica=0)]
    falls = [before - after for before, after in itertools.pairwise(rates)]
    assert falls[3] == pytest.approx(2 * falls[-4]) and rates[-1] == pytest.approx(max(rates) / 18)
