"""The whole application of `tailrace serve`."""

from importlib.metadata import version

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response

from tailrace.api.errors import Refusal
from tailrace.engine.engine import Engine
from tailrace.server.dashboard.routes import add_dashboard
from tailrace.server.endpoints import Endpoints
from tailrace.server.host import Host
from tailrace.server.keys import Keys
from tailrace.server.metrics import add_metrics
from tailrace.server.origins import OriginGuard
from tailrace.server.request_id import REPLY_HEADERS, RequestIds
from tailrace.server.responses import error_response
from tailrace.server.routes import add_routes
from tailrace.server.spans import APP_TELEMETRY, export_spans


def build_app(
    engine: Engine, api_keys: list[str], admin_keys: list[str], origins: list[str]
) -> FastAPI:
    export_spans()
    # The documentation pages would load their scripts from another site.
    app = FastAPI(
        title="tailrace",
        version=version("tailrace"),
        docs_url=None,
        redoc_url=None,
        telemetry=APP_TELEMETRY,
    )
    host, endpoints = Host(engine), Endpoints(Keys(api_keys, admin_keys))
    add_routes(endpoints, host)
    add_metrics(endpoints, host)
    add_dashboard(endpoints, host)
    app.include_router(endpoints.router)

    @app.exception_handler(HTTPException)
    async def no_such_route(_: Request, error: HTTPException) -> Response:
        message = f"{error.detail}. /openapi.json lists the routes."
        response = error_response(Refusal(error.status_code, "unknown_route", message))
        response.headers.update(error.headers or {})
        return response

    # A page that has a key was given it, so keys open the server to every origin unless told.
    origins = [origin.strip().rstrip("/").lower() for origin in origins]
    keyless = not (api_keys or admin_keys)
    app.add_middleware(
        CORSMiddleware,
        allow_origins=origins if origins or keyless else ["*"],
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=REPLY_HEADERS,
    )
    if keyless:
        app.add_middleware(OriginGuard, allowed=origins)
    app.add_middleware(RequestIds)
    return app
