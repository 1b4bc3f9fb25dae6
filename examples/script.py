"""A plain script: no asyncio, and no `if __name__ == "__main__"`."""

import os

import tailrace

with tailrace.BlockingEngine(
    os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-360M-Instruct")
) as engine:
    question = [{"role": "user", "content": "What is the capital of France?"}]
    for delta in engine.chat(question, max_tokens=50, temperature=0):
        print(delta.text, end="", flush=True)
    print()

    # Jobs start at once, so these three run as one batch.
    jobs = [
        engine.generate(
            f"The capital of {land} is", choice=[" Madrid", " Rome", " Tokyo"], temperature=0
        )
        for land in ("Italy", "Japan", "Spain")
    ]
    print([job.result().text for job in jobs])
