"""Routes that list, load and unload embedding models."""

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from tailrace.api import openai
from tailrace.api.body import note_ignored
from tailrace.server.endpoints import Endpoints
from tailrace.server.hosting.switcher import Switcher
from tailrace.server.keys import Identity
from tailrace.server.openapi import plain_body
from tailrace.server.responses import json_response
from tailrace.server.tabby import bodies
from tailrace.server.tabby.loading import progress


class EmbeddingLoad(Struct):
    embedding_model_name: str
    embeddings_device: str = "cpu"


def add_embedding_model_routes(endpoints: Endpoints, host: Switcher) -> None:
    model = host.embedding

    async def list_models(_: Request, identity: Identity) -> Response:
        names = [model.embedder.name] if model.embedder else []
        names += model.folder.names() if identity.admin else []
        return json_response(openai.listing(map(openai.card, dict.fromkeys(names))))

    async def describe(*_: object) -> Response:
        return json_response(openai.card(model.loaded().name))

    async def load(request: Request, _: Identity) -> Response:
        asked = await bodies.read(request, EmbeddingLoad, "embedding_model_name")
        if asked.embeddings_device.lower() != "cpu":
            note_ignored("embeddings_device")
        await model.load(asked.embedding_model_name)
        return json_response(progress("embedding_model", 1, 1, "finished").data)

    async def unload(*_: object) -> Response:
        await model.unload()
        return json_response(None)

    schema = plain_body(EmbeddingLoad)
    endpoints.add("GET", "/v1/model/embedding/list", list_models)
    endpoints.add("GET", "/v1/model/embedding", describe)
    endpoints.add("POST", "/v1/model/embedding/load", load, "admin", requestBody=schema)
    endpoints.add("POST", "/v1/model/embedding/unload", unload, "admin")
