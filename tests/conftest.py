import pytest
from jobs import Job


@pytest.fixture
def new_job(tmp_path):
    """Makes jobs from tables of settings, and ends whatever a failed test leaves running."""
    jobs = []

    def make(**tables):
        jobs.append(Job(tmp_path / f"job{len(jobs)}", **tables))
        return jobs[-1]

    yield make
    for job in jobs:
        job.close()
