"""Your own FastAPI app, with tailrace's routes beside yours.

uvicorn embedded_routes:app
"""

import contextlib
import os

from fastapi import FastAPI

import tailrace

engine = tailrace.Engine(os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-360M-Instruct"))


@contextlib.asynccontextmanager
async def lifespan(_):
    async with engine:
        yield


app = FastAPI(lifespan=lifespan)
app.include_router(tailrace.server.router(engine))


@app.get("/load")
async def load():
    now = engine.snapshot()
    return {"jobs": len(now.pending + now.active + now.parked), "pages": now.pages_in_use}
