"""The gateway's HTTP application."""

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from mixfleet.api.answers import error_document
from mixfleet.api.dispatcher import Dispatcher
from mixfleet.api.inference import infer
from mixfleet.api.operations import BY_PATH
from mixfleet.errors import RequestError
from mixfleet.scheduling.routes import Route
from mixfleet.status import FleetStatus


def create_app(dispatcher: Dispatcher, fleet_status: Callable[[], Awaitable[FleetStatus]]) -> ASGIApp:
    api = FastAPI(title="mixfleet", docs_url=None, redoc_url=None)
    admission = dispatcher.admission

    def route_of(name: str) -> Route:
        if router := admission.routers.get(name):
            return router.route
        raise RequestError(404, f"No model is called `{name[:256]}`.", "model_not_found")

    @api.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {
            "object": "list",
            "data": [_card(admission.routers[name].route) for name in sorted(admission.routers)],
        }

    @api.get("/v1/models/{name:path}")
    async def get_model(name: str) -> dict[str, Any]:
        return _card(route_of(name))

    @api.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @api.get("/ready")
    async def ready() -> dict[str, str]:
        """200 once this gateway can route, whatever state the models are in."""
        if not admission.informed.is_set():
            raise RequestError(503, "The gateway has not yet heard from the planner.", "not_ready")
        return {"status": "ready"}

    @api.get("/ready/{name:path}")
    async def model_ready(name: str) -> dict[str, str]:
        """200 once the model has its minimum replicas."""
        if not route_of(name).ready:
            raise RequestError(503, f"`{name}` does not have its minimum replicas.", "not_ready")
        return {"status": "ready"}

    @api.get("/status")
    async def status() -> FleetStatus:
        return await fleet_status()

    @api.exception_handler(RequestError)
    async def refusal(_: Request, error: RequestError) -> Response:
        return Response(error_document(error), error.status, media_type="application/json")

    @api.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        status = 405 if request.url.path in BY_PATH else error.status_code
        message = f"The gateway does not serve {request.method} {request.url.path[:256]}."
        return await refusal(request, RequestError(status, message, "unknown_route"))

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        operation = BY_PATH.get(scope["path"])
        if operation and scope["method"] == "POST":
            await infer(dispatcher, operation, scope, receive, send)
        else:
            await api(scope, receive, send)

    return app


def _card(route: Route) -> dict[str, Any]:
    return {
        "id": route.model,
        "object": "model",
        "created": route.created,
        "owned_by": "mixfleet",
        "max_model_len": route.context,
        "formats": route.formats,
    }
