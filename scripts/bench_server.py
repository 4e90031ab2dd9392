#!/usr/bin/env python3
"""What the server costs on a GPU: streaming clients over HTTP, against `bench --job throughput`.

usage: bench_server.py BINARY CONFIG [FLAG..]

CONFIG gets random weights, and has a byte-level tokenizer.json of the model's size beside it.
"""

import asyncio
import json
import random
import re
import sys
import time
from pathlib import Path
from typing import Any

from measure import ON_GPU, output_of, query_gpu
from serving import served

PROMPT = OUTPUT = 128
CLIENTS, REQUESTS = 512, 2048
ALONE_REQUESTS = 3
SCHEMA_CLIENTS, SCHEMA_OUTPUT = 64, 384
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["author", "editor", "reader"]},
        "is_active": {"type": "boolean"},
    },
    "required": ["name", "age", "role", "is_active"],
    "additionalProperties": False,
}
# Too many for any answer to end early.
SCHEMA = {"type": "array", "items": PERSON, "minItems": 100}


class Load:
    def __init__(self, port: int, vocabulary: dict[str, int]) -> None:
        # Each is one token, so a prompt has a known length.
        self.words = [f" {word[1:]}" for word in vocabulary if re.fullmatch("Ġ[a-z]+", word)]
        self.port = port

    async def client(self, bodies: list[bytes], streams: list[bytes]) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port, limit=1 << 24)
        while bodies:
            body = bodies.pop()
            head = b"POST /v1/completions HTTP/1.1\r\nContent-Type: application/json\r\n"
            writer.write(head + b"Content-Length: %d\r\n\r\n" % len(body) + body)
            assert b" 200 " in await reader.readuntil(b"\r\n\r\n")
            streams.append(await reader.readuntil(b"\r\n0\r\n\r\n"))
        writer.close()

    def run(
        self, clients: int, requests: int, output: int, **fields: Any
    ) -> tuple[float, list[str]]:
        """Output tokens a second, from the first connection to the last byte, and the texts."""
        fields |= {"max_tokens": output, "stream": True, "stream_options": {"include_usage": True}}
        prompts = ("".join(random.choices(self.words, k=PROMPT)) for _ in range(requests))
        bodies = [
            json.dumps(fields | {"prompt": it, "add_special_tokens": False}).encode()
            for it in prompts
        ]
        streams: list[bytes] = []

        async def all_clients() -> None:
            await asyncio.gather(*(self.client(bodies, streams) for _ in range(clients)))

        started = time.perf_counter()
        asyncio.run(all_clients())
        rate = requests * output / (time.perf_counter() - started)
        return rate, [checked_text(stream, output) for stream in streams]


def checked_text(stream: bytes, output: int) -> str:
    *chunks, last = (
        json.loads(event) for event in re.findall(rb"^data: (\{.*)", stream, re.MULTILINE)
    )
    counts = len(chunks), last["usage"]["completion_tokens"], last["usage"]["prompt_tokens"]
    assert counts == (output, output, PROMPT), counts
    return "".join(chunk["choices"][0]["text"] for chunk in chunks)


def check_person(text: str) -> None:
    person, _ = json.JSONDecoder().raw_decode(text.removeprefix("[").lstrip())
    assert list(person) == PERSON["required"] and len(person["name"]) <= 40, text


def report(what: str, rate: float, baseline: float, least: float) -> bool:
    ratio = rate / baseline
    print(f"{what}: {rate:.1f} tokens/s against {baseline:.1f}, {ratio:.3f} (target {least:.3f})")
    return ratio >= least


def main() -> None:
    binary, config, flags = Path(sys.argv[1]), Path(sys.argv[2]), [*ON_GPU, *sys.argv[3:]]
    vocabulary = json.loads(config.with_name("tokenizer.json").read_text())["model"]["vocab"]

    def bench(batch: int, requests: int) -> float:
        job = ["--job=throughput", f"--batch={batch}", f"--requests={requests}", "--json"]
        job += [f"--context={PROMPT}", f"--output-tokens={OUTPUT}"]
        return float(
            json.loads(output_of(binary, "bench", config, *job, *flags))["output_tokens_per_s"]
        )

    print(query_gpu("name"))
    busy, alone = bench(CLIENTS, REQUESTS), bench(1, ALONE_REQUESTS)
    with served(binary, config, "--random-weights", *flags) as port:
        load = Load(port, vocabulary)
        greedy = {"temperature": 0, "ignore_eos": True}
        met = report("1 client", load.run(1, ALONE_REQUESTS, OUTPUT, **greedy)[0], alone, 1 / 1.03)
        met &= report(
            f"{CLIENTS} clients", load.run(CLIENTS, REQUESTS, OUTPUT, **greedy)[0], busy, 0.95
        )
        batch = SCHEMA_CLIENTS, SCHEMA_CLIENTS, SCHEMA_OUTPUT
        free, _ = load.run(*batch, ignore_eos=True)
        bound, texts = load.run(*batch, structured_outputs={"json": SCHEMA})
        for text in texts:
            check_person(text)
        met &= report(f"A schema at batch {SCHEMA_CLIENTS}", bound, free, 1 / 1.05)
    sys.exit(not met)


if __name__ == "__main__":
    main()
