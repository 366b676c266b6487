import pytest

from torchtitan_monarch.adapters.titan.workload import TitanWorkload
from torchtitan_monarch.config import overlay
from torchtitan_monarch.config.schema import ChaosConfig, FaultToleranceConfig, MonarchConfig
from torchtitan_monarch.launcher.job import Job


@pytest.fixture
def cluster_job(tmp_path):
    """Makes the launcher's `Job` from a `[monarch]` table, with no recipe and so no torch."""

    def make(run_dir=tmp_path / "run", **table):
        monarch = overlay.apply(MonarchConfig(), [("job.toml", table)], "monarch")
        return Job(monarch, FaultToleranceConfig(), ChaosConfig(), run_dir, TitanWorkload(b"", ()))

    return make
