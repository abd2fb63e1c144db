"""The gateway's HTTP application."""

from importlib.resources import files
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from mixfleet.api.access import Access
from mixfleet.api.dialects import OPENAI
from mixfleet.api.dispatcher import Dispatcher
from mixfleet.api.inference import Inference
from mixfleet.api.operations import BY_PATH
from mixfleet.api.operator import AskPlanner, operator_routes
from mixfleet.api.reference import describe_inference, reference_page
from mixfleet.config.keys import Key
from mixfleet.errors import RequestError, invalid
from mixfleet.scheduling.routes import Route

_PAGE, _SCRIPT = ((files("mixfleet.api") / name).read_bytes() for name in ("page.html", "page.js"))
_PAGE_POLICY = "default-src 'self'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'"


def create_app(dispatcher: Dispatcher, access: Access, ask_planner: AskPlanner) -> ASGIApp:
    # FastAPI's own /docs runs a script from another site, which could then use the gateway.
    api = FastAPI(title="mixfleet", docs_url=None, redoc_url=None)
    admission, inference = dispatcher.admission, Inference(dispatcher, access)

    async def caller(request: Request) -> Key | None:
        return access.identify(dict(request.scope["headers"]))

    async def admin(request: Request) -> None:
        access.require_admin(dict(request.scope["headers"]))

    def route_of(name: str, key: Key | None = None) -> Route:
        if (router := admission.by_name.get(name)) and (key is None or key.may_use(name)):
            return router.route
        raise RequestError(404, f"No model is called `{name[:256]}`.", "model_not_found")

    @api.get("/v1/models")
    async def list_models(key: Annotated[Key | None, Depends(caller)]) -> dict[str, Any]:
        """The models and adapters that this key may use."""
        names = [name for name in sorted(admission.by_name) if key is None or key.may_use(name)]
        return {"object": "list", "data": [_card(name, route_of(name)) for name in names]}

    @api.get("/v1/models/{name:path}")
    async def get_model(name: str, key: Annotated[Key | None, Depends(caller)]) -> dict[str, Any]:
        """One of them."""
        return _card(name, route_of(name, key))

    @api.get("/health")
    async def health() -> dict[str, str]:
        """200 while this gateway runs. Needs no key."""
        return {"status": "ok"}

    # KubeRay asks here, as it would ask Serve's proxy, before it adds the head pod to its Service.
    @api.get("/-/healthz", include_in_schema=False)
    @api.get("/ready")
    async def ready() -> dict[str, str]:
        """200 once this gateway can route, whatever state the models are in. Needs no key."""
        if not admission.informed.is_set():
            raise RequestError(503, "The gateway has not yet heard from the planner.", "not_ready")
        return {"status": "ready"}

    @api.get("/ready/{name:path}")
    async def model_ready(name: str) -> dict[str, str]:
        """200 once the model has its minimum replicas. Needs no key."""
        if not route_of(name).ready:
            raise RequestError(503, f"`{name}` does not have its minimum replicas.", "not_ready")
        return {"status": "ready"}

    @api.get("/", include_in_schema=False)
    async def page() -> HTMLResponse:
        return HTMLResponse(_PAGE, headers={"content-security-policy": _PAGE_POLICY})

    @api.get("/page.js", include_in_schema=False)
    async def script() -> Response:
        return Response(_SCRIPT, media_type="text/javascript")

    @api.get("/docs", include_in_schema=False)
    async def docs() -> HTMLResponse:
        return HTMLResponse(reference_page(api.openapi()))

    api.include_router(operator_routes(ask_planner), dependencies=[Depends(admin)])
    describe_inference(api)

    @api.exception_handler(RequestError)
    async def refusal(_: Request, error: RequestError) -> Response:
        retry = {"retry-after": str(error.retry_after_s)} if error.retry_after_s else None
        return JSONResponse(OPENAI.error(error), error.status, retry)

    @api.exception_handler(RequestValidationError)
    async def bad_query(request: Request, error: RequestValidationError) -> Response:
        problem = error.errors()[0]
        return await refusal(request, invalid(f"`{problem['loc'][-1]}`: {problem['msg']}."))

    @api.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        path = request.scope["path"][:256]
        why = " Responses are not stored." if path.startswith("/v1/responses/") else " /docs lists its routes."
        message = f"The gateway does not serve {request.method} {path}.{why}"
        return await refusal(
            request, RequestError(405 if path in BY_PATH else error.status_code, message, "unknown_route")
        )

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        operation = BY_PATH.get(scope["path"])
        if operation and scope["method"] == "POST":
            await inference(operation, scope, receive, send)
        else:
            await api(scope, receive, send)

    return app


def _card(name: str, route: Route) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": route.created,
        "owned_by": "mixfleet",
        "parent": None if name == route.model else route.model,
        "max_model_len": route.context,
        "formats": route.formats,
    }
