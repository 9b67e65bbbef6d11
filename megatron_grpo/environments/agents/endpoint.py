"""The HTTP server through which agents call the policy. It runs on a thread of a replica's first rank."""

import asyncio
import hashlib
import socket
import threading
from collections.abc import Mapping

from aiohttp import web

from megatron_grpo.environments.agents.protocol import Refusal, event_stream, read_request, response
from megatron_grpo.environments.agents.session import PendingChatRequest, Session
from megatron_grpo.errors import InputError

_REQUEST_BYTES = 8 * 2**20
_REQUEST_BYTES_WITH_IMAGES = 128 * 2**20  # Each call has all the images so far, in Base64.
_BACKLOG = 4096


class Endpoint:
    """Serves OpenAI's chat completions API on a free port. A call's API key tells which rollout it belongs to."""

    def __init__(self, host: str, sessions: Mapping[str, Session], takes_images: bool = False) -> None:
        """`sessions` has those that run, by their API key."""
        try:
            listener = socket.create_server((host, 0))
        except OSError as error:
            raise InputError(f"environment.host is {host}, on which the endpoint cannot listen: {error}") from None
        public_host = socket.gethostname() if host == "0.0.0.0" else host
        port = listener.getsockname()[1]
        self.url = f"http://{public_host}:{port}/v1"
        self._sessions = sessions
        self._request_bytes = _REQUEST_BYTES_WITH_IMAGES if takes_images else _REQUEST_BYTES

        application = web.Application(client_max_size=self._request_bytes)
        application.router.add_route("*", "/{path:.*}", self._handle)
        # With `handler_cancellation`, a handler learns that its client has hung up.
        self._runner = web.AppRunner(application, access_log=None, shutdown_timeout=1, handler_cancellation=True)
        self._loop = asyncio.new_event_loop()
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(web.SockSite(self._runner, listener, backlog=_BACKLOG).start())
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def _handle(self, http: web.Request) -> web.Response:
        api_key = http.headers.get("Authorization", "").removeprefix("Bearer ")
        session = self._sessions.get(api_key)
        if session is None:
            return _refuse(Refusal("the API key is not that of a running rollout", "invalid_api_key", 401))

        try:
            return await self._route(http, session)
        except Refusal as refusal:
            if session.refusal is None:
                session.refusal = refusal
            return _refuse(refusal)

    async def _route(self, http: web.Request, session: Session) -> web.Response:
        if http.method == "POST" and http.path == "/v1/chat/completions":
            return await self._complete(http, session)
        if http.method == "GET" and http.path == "/v1/models":
            model = {"id": "policy", "object": "model", "created": 0, "owned_by": "megatron-grpo"}
            return web.json_response({"object": "list", "data": [model]})
        raise Refusal(f"there is no {http.method} {http.path:.80}: use /v1/chat/completions", "unknown_url", 404)

    async def _complete(self, http: web.Request, session: Session) -> web.Response:
        try:
            body = await http.read()
        except web.HTTPRequestEntityTooLarge:
            message = f"a request may have at most {self._request_bytes >> 20} MiB"
            raise Refusal(message, "request_too_large", 413) from None

        if session.images is None:
            request = read_request(body)
        else:  # Decoding or fetching an image must not hold up the other agents.
            request = await asyncio.to_thread(read_request, body, session.images)
        repeated = http.headers.get("X-Stainless-Retry-Count", "0") != "0"
        pending = session.add(PendingChatRequest(hashlib.blake2b(body).digest(), request), repeated)

        try:
            # The answer must outlive a client that hangs up, which may ask for it again.
            reply = await asyncio.shield(asyncio.wrap_future(pending.answer))
        except asyncio.CancelledError:
            pending.abandoned = True
            raise

        if isinstance(reply, Refusal):
            raise reply
        if pending.request.stream:
            return web.Response(text=event_stream(pending.request, reply), content_type="text/event-stream")
        return web.json_response(response(pending.request, reply))


def _refuse(refusal: Refusal) -> web.Response:
    return web.json_response(refusal.body, status=refusal.status)
