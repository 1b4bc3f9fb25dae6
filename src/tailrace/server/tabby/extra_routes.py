"""Routes for what is loaded beside the model: adapters, and an embedding model."""

from typing import Annotated

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response

from tailrace.api import openai
from tailrace.api.body import note_ignored
from tailrace.api.reply import Json
from tailrace.config.keys import Lora
from tailrace.server.endpoints import Endpoints
from tailrace.server.keys import Identity
from tailrace.server.openapi import plain_body
from tailrace.server.responses import json_response
from tailrace.server.tabby import bodies
from tailrace.server.tabby.loading import progress
from tailrace.server.tabby.loras import lora_folder
from tailrace.server.tabby.switcher import Switcher


class LoraLoad(Struct):
    loras: Annotated[list[Lora], Meta(max_length=64)]
    skip_queue: bool = False


class EmbeddingLoad(Struct):
    embedding_model_name: str
    embeddings_device: str = "cpu"


def add_lora_routes(endpoints: Endpoints, host: Switcher) -> None:
    folder = lora_folder(host.config)

    def cards(scalings: dict[str, float | None]) -> Json:
        return openai.listing(openai.card(name, "lora", scaling=s) for name, s in scalings.items())

    def active() -> dict[str, float | None]:
        return {lora.name: lora.scaling for lora in host.model.loras} if host.model else {}

    async def list_loras(_: Request, identity: Identity) -> Response:
        offered = dict.fromkeys(folder.names() if identity.admin else ())
        return json_response(cards(offered | active()))

    async def list_active(*_: object) -> Response:
        host.current()
        return json_response(cards(active()))

    async def load(request: Request, _: Identity) -> Response:
        """Replaces the active set. The log says why one failed."""
        asked = await bodies.read(request, LoraLoad)
        for lora in asked.loras:
            folder.place(lora.name, "loras")
        loaded = [lora.name for lora in await host.set_loras(asked.loras, hurry=asked.skip_queue)]
        failed = [lora.name for lora in asked.loras if lora.name not in loaded]
        return json_response({"success": loaded, "failure": failed})

    async def unload(*_: object) -> Response:
        await host.set_loras([], hurry=False)
        return json_response(None)

    for path in ("/v1/loras", "/v1/lora/list"):
        endpoints.add("GET", path, list_loras)
    endpoints.add("GET", "/v1/lora", list_active)
    endpoints.add("POST", "/v1/lora/load", load, "admin", requestBody=plain_body(LoraLoad))
    endpoints.add("POST", "/v1/lora/unload", unload, "admin")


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
