"""Give orders to the code in user_services.py, and read the faults that it causes."""

import pytest

from megatron_grpo.runtime import activity
from tests.support.runs import USER_CODE

SERVICES = USER_CODE / "user_services.py"


@pytest.fixture
def orders(tmp_path, monkeypatch):
    """The folder for the orders. This process records its faults there too, as a rank would."""
    monkeypatch.setenv("ORDERS", str(tmp_path))
    monkeypatch.setattr(activity, "current", activity.Activity(0, tmp_path))
    return tmp_path
