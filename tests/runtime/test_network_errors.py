"""What the errors of real clients are taken for."""

import asyncio
import email.utils
import json
import time
import urllib.request

import aiohttp
import httpx
import pytest
import requests

from megatron_grpo.runtime.network_errors import certain_outage, is_timeout, possible_outage, seconds_to_wait
from tests.rewards.servers import judge_server
from tests.support.runs import free_port

BODY = json.dumps({"messages": []}).encode()


def with_aiohttp(url, timeout):
    async def post():
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(timeout), raise_for_status=True) as session:
            await session.post(url, data=BODY)

    asyncio.run(post())


CLIENTS = {
    "urllib": lambda url, timeout: urllib.request.urlopen(url, BODY, timeout),
    "requests": lambda url, timeout: requests.post(url, BODY, timeout=timeout).raise_for_status(),
    "httpx": lambda url, timeout: httpx.post(url, content=BODY, timeout=timeout).raise_for_status(),
    "aiohttp": with_aiohttp,
}


@pytest.mark.parametrize("client", CLIENTS.values(), ids=CLIENTS)
def test_only_what_no_request_can_cause_is_certain(client):
    def error_of(url, timeout=30):
        with pytest.raises(Exception) as raised:
            client(url, timeout)
        return raised.value

    assert "no connection" in certain_outage(error_of(f"http://127.0.0.1:{free_port()}"), "it").problem
    verdicts = {}
    with judge_server() as server:
        for fault in (400, 404, 408, 429, 500, 502, 503, 504, "reset", "stall"):
            server.fault = lambda _, fault=fault: fault
            error = error_of(server.url, 0.1 if fault == "stall" else 30)
            verdicts[fault] = (bool(possible_outage(error, "it")), bool(certain_outage(error, "it")))
            assert is_timeout(error) == (fault == "stall")

        server.fault = lambda _: (503, {"retry-after": "7"})
        assert certain_outage(error_of(server.url), "it").retry_after == 7

    expected = dict.fromkeys((400, 404), (False, False)) | dict.fromkeys((429, 502, 503), (True, True))
    assert verdicts == expected | dict.fromkeys((408, 500, 504, "reset", "stall"), (True, False))


def test_retry_after_is_read_in_each_form_of_the_standard():
    later = time.time() + 1000
    dates = [email.utils.formatdate(later, usegmt=True), time.asctime(time.gmtime(later))]
    dates.append(time.strftime("%A, %d-%b-%y %H:%M:%S GMT", time.gmtime(later)))
    assert [seconds_to_wait(date) for date in dates] == pytest.approx([1000] * 3, abs=30)
    others = ("120", "Fri, 31 Dec 1999 23:59:59 GMT", "-1", "soon", "nan", "inf", "", None)
    assert [seconds_to_wait(text) for text in others] == [120, 0, 0, None, None, None, None, None]
