import pytest

from tests.runtime.background import BackgroundJob


@pytest.fixture
def background():
    """Makes a `BackgroundJob` that does not outlast the test."""
    jobs = []

    def make(settings, **variables):
        jobs.append(BackgroundJob(settings, **variables))
        return jobs[-1]

    yield make
    for job in jobs:
        job.kill()
