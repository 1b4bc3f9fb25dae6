"""An endpoint with stop logic of its own: it replies with as many words as fit a width.

uvicorn custom_endpoint:app
"""

import textwrap

from embedded_routes import app, engine
from fastapi import HTTPException

import tailrace


@app.get("/headline")
async def headline(prompt: str, width: int = 40):
    text = ""
    try:
        async for delta in engine.generate(prompt, temperature=0, ban_eos_token=True):
            text += delta.text
            if len(text) > width:
                break  # This cancels the job. There is no clean-up to remember.
    except tailrace.InvalidRequest as error:
        raise HTTPException(400, str(error)) from error
    return {"headline": textwrap.shorten(text, width, placeholder="")}
