"""Agents of the kinds that users bring. Each row's `kind` decides what one does."""

import json
import os
import signal
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

import openai
import openai.resources.chat

DOUBLE = {"type": "function", "function": {"name": "double", "parameters": {"type": "object"}}}


def ask(base_url, api_key, kind, options):
    """The reply's text and its number of tokens. Two kinds use OpenAI's client, which is slow to start in each fork."""
    if kind not in ("extends", "streams"):
        _, body = post(f"{base_url}/chat/completions", api_key, options)
        return body["choices"][0]["message"]["content"], body["usage"]["completion_tokens"]

    completions = openai.OpenAI(base_url=base_url, api_key=api_key).chat.completions
    if kind == "streams":
        with completions.stream(**options, stream_options={"include_usage": True}) as stream:
            reply = stream.get_final_completion()
    else:
        reply = completions.create(**options)
    return reply.choices[0].message.content, reply.usage.completion_tokens


def talks(base_url, api_key, prompt, kind):
    """Three calls. The reward is the number of tokens that the endpoint says it wrote."""
    messages = list(prompt)
    tokens = 0
    for number in (101, 102, 103):
        options = {"model": "any", "messages": messages, "temperature": 0, "max_tokens": 4096}
        options |= {"brief": {"max_completion_tokens": 12}, "stops": {"stop": [" 1", "never"]}}.get(kind, {})
        said, written = ask(base_url, api_key, kind, options)
        asked = {"role": "user", "content": str(number)}
        tokens += written
        if kind == "backtracks" and number == 102:
            messages[-1] = asked
        elif kind == "forgets":
            messages = [{"role": "developer", "content": [{"type": "text", "text": "99"}]}, asked]
        else:
            messages += [{"role": "assistant", "content": "88 88" if kind == "edits" else said}, asked]
    return tokens


def troubled(base_url, api_key, prompt, kind, folder):
    """It uses no client library, which would take much of a short timeout to start."""
    if kind == "never calls":
        return 1

    def call():
        status, body = post(f"{base_url}/chat/completions", api_key, {"messages": prompt})
        if status != 200:
            raise RuntimeError(body)

    call()
    if kind == "raises":
        raise KeyError("a broken agent")
    if kind == "crashes":
        os.kill(os.getpid(), signal.SIGSEGV)
    if kind == "hangs":
        Path(folder, str(subprocess.Popen(["sleep", "600"]).pid)).touch()
        time.sleep(600)
    while kind == "never ends":
        call()
    return 1


def post(url, api_key, body, **headers):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Authorization": f"Bearer {api_key}", **headers})
    try:
        with urllib.request.urlopen(request) as reply:
            return reply.status, json.load(reply)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


def errs(base_url, api_key, prompt, folder):
    """Notes what it is told for calls that are wrong, for one from another program, and for that one repeated."""
    url = f"{base_url}/chat/completions"
    right = {"messages": prompt}
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:"}}]}]
    told = {
        "key": post(url, "sk-wrong", right),
        "path": post(f"{base_url}/responses", api_key, right),
        "json": post(url, api_key, b"{"),
        "empty": post(url, api_key, {"messages": []}),
        "n": post(url, api_key, right | {"n": 2}),
        "image": post(url, api_key, {"messages": image}),
        "tools": post(url, api_key, right | {"tools": [DOUBLE]}),
        "size": post(url, api_key, b" " * (8 * 2**20 + 1)),
        "context": post(url, api_key, {"messages": [{"role": "user", "content": "20 " * 300}]}),
    }
    curl = ["curl", "-s", url, "-H", f"Authorization: Bearer {api_key}", "-d", json.dumps(right)]
    told["curl"] = 200, json.loads(subprocess.check_output(curl))
    told["repeated"] = post(url, api_key, right, **{"x-stainless-retry-count": "1"})
    Path(folder, f"{os.getpid()}.json").write_text(json.dumps(told | {"url": base_url}))
    return 1


def relays(base_url, api_key, prompt, calls, file, raises):
    """Makes a call with each of these sets of fields, and notes the answers. It answers a reply as ReAct does."""
    messages = list(prompt)
    answers = []
    for fields in calls:
        status, body = post(f"{base_url}/chat/completions", api_key, {"messages": messages} | fields)
        answers.append(body["choices"][0] if status == 200 else body["error"])
        if status == 200:
            message = answers[-1]["message"]
            results = [
                {"role": "tool", "tool_call_id": call["id"], "content": "42"} for call in message.get("tool_calls", [])
            ]
            messages += [message, *(results or [{"role": "user", "content": "Observation: 42"}])]
    Path(file).write_text(json.dumps(answers))
    if raises:
        raise KeyError("its own fault")
    return 1


def needs_a_column(base_url, api_key, solution):
    return 1
