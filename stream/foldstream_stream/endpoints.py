"""`/metrics`, `/healthz` and `/readyz`. Faust's own web server stays off, since it serves table rows."""

import logging
from collections.abc import Awaitable, Callable

from aiohttp import web
from prometheus_client.aiohttp import make_aiohttp_handler
from yarl import URL

from foldstream.errors import FoldstreamError

log = logging.getLogger(__name__)
Check = Callable[[], str | None]
"""Returns what is wrong, or None."""


async def start_endpoints(address: str, health: Check, readiness: Check) -> None:
    def probe(check: Check) -> Callable[[web.Request], Awaitable[web.Response]]:
        async def respond(_: web.Request) -> web.Response:
            complaint = check()
            return web.Response(text=f"{complaint or 'ok'}\n", status=503 if complaint else 200)

        return respond

    app = web.Application()
    app.router.add_get("/metrics", make_aiohttp_handler())
    app.router.add_get("/healthz", probe(health))
    app.router.add_get("/readyz", probe(readiness))
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        url = URL(f"http://{address}")
        if url.explicit_port is None:
            raise ValueError("it has no port")
        await web.TCPSite(runner, url.host, url.explicit_port).start()
    except (OSError, ValueError) as error:
        raise FoldstreamError(
            f"Cannot listen on --http {address}: {error}. Give another HOST:PORT."
        ) from None
    log.info("Metrics and health checks are at http://%s:%d.", *runner.addresses[0][:2])
