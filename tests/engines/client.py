"""`python client.py PORT MODEL REQUESTS TOKENS`: stream chat answers, 32 at a time, with the `openai` client."""

import asyncio
import json
import sys

from openai import AsyncOpenAI

CAPITALS = {
    "France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Germany": "Berlin",
    "Spain": "Madrid", "Russia": "Moscow", "Egypt": "Cairo", "England": "London",
}  # fmt: skip


async def main(port, model, requests, tokens):
    client = AsyncOpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", timeout=1800, max_retries=0)
    places = asyncio.Semaphore(32)

    async def ask(number):
        country = list(CAPITALS)[number % len(CAPITALS)]
        messages = [{"role": "user", "content": f"What is the capital of {country}?"}]
        async with places:
            options = {"max_tokens": int(tokens), "temperature": 0, "stream": True}
            stream = await client.chat.completions.create(model=model, messages=messages, **options)
            choices = [chunk.choices[0] async for chunk in stream if chunk.choices]
        text = "".join(choice.delta.content or "" for choice in choices)
        return {"capital": CAPITALS[country], "text": text, "end": choices[-1].finish_reason}

    print(json.dumps(await asyncio.gather(*map(ask, range(int(requests))))))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
