"""The HTTP routes."""

import asyncio
import time
from dataclasses import asdict
from typing import Any

from fastapi import FastAPI, HTTPException, Request
from starlette.responses import Response

from pypto_serving.core.errors import EngineError, InvalidRequestError
from pypto_serving.server.async_llm import AsyncLLM
from pypto_serving.server.bodies import ChatBody, CompletionBody, ResetBody, parse_body
from pypto_serving.server.config import ServerConfig
from pypto_serving.server.errors import UnknownModelError, install_error_handlers
from pypto_serving.server.metrics import CONTENT_TYPE, Metrics
from pypto_serving.server.replies import ChatReply, CompletionReply, Reply
from pypto_serving.server.responses import EventStream, JsonResponse, unless_client_leaves


def create_app(llm: AsyncLLM, config: ServerConfig) -> FastAPI:
    model_name = config.served_model_name or llm.config.model
    app = FastAPI(title="pypto-serving", docs_url=None, redoc_url=None, default_response_class=JsonResponse)
    install_error_handlers(app)
    registration = llm.frontend.registration
    metrics = llm.metrics = Metrics(config.metrics_prefix, model_name, llm.config, registration, llm.worker)
    model_card = {
        "id": model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "pypto-serving",
        "max_model_len": registration.max_model_len,
    }

    def check_model(asked: str | None) -> None:
        if asked and asked != model_name:
            raise UnknownModelError(asked, model_name)

    def check_engine() -> None:
        if llm.worker.failure:
            raise EngineError(llm.worker.failure)

    async def answer(request: Request, reply: Reply) -> Response:
        check_engine()
        if reply.body.stream:
            return EventStream(reply.events(llm.run(reply.choices)))
        completions = await unless_client_leaves(request.receive, llm.complete(reply.choices))
        return Response(status_code=499) if completions is None else JsonResponse(reply.whole(completions))

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body = parse_body(await request.body(), ChatBody)
        check_model(body.model)
        choices = await asyncio.to_thread(
            llm.frontend.prepare_chat, body.messages, body.sampling_params(), body.chat_template_kwargs
        )
        return await answer(request, ChatReply(model_name, body, choices))

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        body = parse_body(await request.body(), CompletionBody)
        check_model(body.model)
        if body.prompt == []:
            raise InvalidRequestError("The prompt is empty.", "prompt")
        choices = await asyncio.to_thread(llm.frontend.prepare, body.prompt, body.sampling_params())
        return await answer(request, CompletionReply(model_name, body, choices))

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [model_card]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        check_model(name)
        return model_card

    @app.get("/health")
    async def health() -> dict[str, str]:
        check_engine()
        return {"status": "ok"}

    @app.get("/server_info")
    async def server_info() -> dict[str, Any]:
        facts = asdict(registration)
        limits = facts.pop("limits")
        return {"model": model_name, **facts, **limits, "replicas": [{"pid": llm.worker.pid}]}

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE)

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache(request: Request) -> dict[str, bool]:
        flags = (request.query_params.get(name, "") for name in ("force", "reset_running_requests"))  # vLLM's name
        force = parse_body(await request.body() or b"{}", ResetBody).force
        if not await llm.reset_prefix_cache(force or any(flag.lower() in ("true", "1") for flag in flags)):
            raise HTTPException(409, "Requests are using the cache. Try again when idle, or pass force=true.")
        return {"success": True}

    return app
