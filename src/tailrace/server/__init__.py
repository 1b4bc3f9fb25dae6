"""HTTP: `router` gives any FastAPI app the routes that `tailrace serve` generates with."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tailrace.server.routes import router

__all__ = ["router"]


def __getattr__(name: str) -> Any:
    """On first use, so that `tailrace serve` can start its worker before it imports FastAPI."""
    if name == "router":
        from tailrace.server.routes import router

        return router
    raise AttributeError(f"module 'tailrace.server' has no attribute {name!r}")
