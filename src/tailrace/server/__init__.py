"""HTTP: `router` gives any FastAPI app the routes that `tailrace serve` has."""

from tailrace.server.routes import router

__all__ = ["router"]
