"""What a server adds to every request. The engine sees only the result."""

from dataclasses import dataclass, field
from typing import Any

from tailrace.api.errors import Refusal
from tailrace.api.presets import Preset
from tailrace.engine.engine import Engine
from tailrace.text.reply import END_THINK, THINK
from tailrace.text.tool_calls import Syntax


@dataclass(frozen=True, kw_only=True)
class Rules:
    model_name: str = ""  # In replies. Empty is the engine's own.
    preset: Preset | None = None
    loras: tuple[str, ...] = ()  # For a request that names none.

    template: str | None = ""  # Empty is the model's own, and None turns chat off.
    template_stops: tuple[str, ...] = ()
    default_variables: dict[str, Any] = field(default_factory=dict)
    forced_variables: dict[str, Any] = field(default_factory=dict)

    # None leaves each of these to what the template shows.
    reasons: bool | None = None
    starts_in_reasoning: bool | None = None
    reasoning_tags: tuple[str, str] = (THINK, END_THINK)
    tool_syntax: Syntax | None = None

    log_texts: bool = False
    log_settings: bool = False

    def settings(self, given: dict[str, Any]) -> dict[str, Any]:
        settings = self.preset.apply(given) if self.preset else dict(given)
        if self.loras:
            settings.setdefault("lora", self.loras)
        return settings

    def template_for(self, engine: Engine) -> str:
        if self.template is None:
            message = "The chat template was unloaded. An admin can POST /v1/template/switch."
            raise Refusal(422, "no_chat_template", message)
        return self.template or engine.info.chat_template
