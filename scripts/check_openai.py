#!/usr/bin/env python3
"""Tries `serve` with the `openai` package, on SmolLM2-135M-Instruct, which it downloads, and on
two of the reference cases.

usage: check_openai.py BINARY
"""

import base64
import json
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import openai
import pydantic
from serving import SMOLLM2, served

ENCODERS = Path(__file__).parents[1] / "tests/reference/encoders"
QUESTION: Any = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY: dict[str, Any] = {"model": SMOLLM2, "temperature": 0}


class Capital(pydantic.BaseModel):
    city: Literal["Berlin", "Paris", "Rome"]
    is_in_europe: bool


def check_chat(client: openai.OpenAI) -> None:
    asked: Any = GREEDY | {"messages": QUESTION, "max_completion_tokens": 12}
    whole = client.chat.completions.create(**asked, logprobs=True, top_logprobs=2)
    assert "Paris" in whole.choices[0].message.content
    assert len(whole.choices[0].logprobs.content) == whole.usage.completion_tokens
    with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    assert streamed.choices[0].message.content == whole.choices[0].message.content
    assert streamed.usage and streamed.usage.prompt_tokens_details
    assert streamed.usage.prompt_tokens_details.cached_tokens == 0


def check_completions(client: openai.OpenAI) -> None:
    asked: Any = GREEDY | {"prompt": "1, 2, 3,", "stop": " 7", "echo": True, "logprobs": 1}
    whole = client.completions.create(**asked).choices[0]
    assert (whole.text, whole.finish_reason) == ("1, 2, 3, 4, 5, 6,", "stop"), whole
    assert whole.logprobs.token_logprobs[0] is None
    chunks = client.completions.create(**asked, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.text


def check_structured_output(client: openai.OpenAI) -> None:
    answer = client.chat.completions.parse(**GREEDY, messages=QUESTION, response_format=Capital)
    assert isinstance(answer.choices[0].message.parsed, Capital)


def check_tools(client: openai.OpenAI) -> None:
    tools = [openai.pydantic_function_tool(Capital)]
    asked: Any = GREEDY | {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    with client.chat.completions.stream(**asked, messages=QUESTION) as stream:
        choice = stream.get_final_completion().choices[0]
    [call] = choice.message.tool_calls or []
    assert (call.function.name, choice.finish_reason) == ("Capital", "tool_calls")
    Capital(**json.loads(call.function.arguments))
    result = {"role": "tool", "tool_call_id": call.id, "content": "Right."}
    messages: Any = [*QUESTION, choice.message, result]
    assert client.chat.completions.create(**GREEDY, messages=messages, max_tokens=2).choices


def check_errors(client: openai.OpenAI) -> None:
    cases: Any = [
        (openai.AuthenticationError, client.with_options(api_key="wrong"), {}),
        (openai.NotFoundError, client, {"model": "other"}),
        (openai.BadRequestError, client, {"max_tokens": 10_000, "stream": True}),
    ]
    for error, own, fields in cases:
        try:
            own.chat.completions.create(**GREEDY | fields, messages=QUESTION)
        except error as refusal:
            assert refusal.code
        else:
            raise AssertionError(f"no {error.__name__}")


def check_embeddings(client: openai.OpenAI) -> None:
    # By itself, the package asks for base64.
    request: dict[str, Any] = dict(model=client.models.list().data[0].id, input=["a fox", "snow"])
    decoded = client.embeddings.create(**request).data
    plain = client.embeddings.create(**request, encoding_format="float").data
    assert [it.index for it in decoded] == [0, 1]
    for first, second in zip(decoded, plain, strict=True):
        assert math.dist(first.embedding, second.embedding) < 1e-5 < math.hypot(*first.embedding)


def check_images(client: openai.OpenAI) -> None:
    size: Any = "48x32"
    pictures = client.images.generate(prompt="a fox", size=size, n=2).data or []
    files = {base64.b64decode(it.b64_json or "") for it in pictures}
    assert len(files) == 2 and all(it.startswith(b"\x89PNG") for it in files)


@contextmanager
def client_of(checkpoint: object) -> Iterator[openai.OpenAI]:
    with served(Path(sys.argv[1]), checkpoint, "--device=cpu", "--api-key=key") as port:
        direct = openai.DefaultHttpxClient(trust_env=False)
        url = f"http://127.0.0.1:{port}/v1"
        yield openai.OpenAI(base_url=url, api_key="key", max_retries=0, http_client=direct)


def main() -> None:
    with client_of(SMOLLM2) as client:
        assert list(client.models.list()) == [client.models.retrieve(SMOLLM2)]
        check_chat(client)
        check_completions(client)
        check_structured_output(client)
        check_tools(client)
        check_errors(client)
    with client_of(ENCODERS / "bert") as client:
        check_embeddings(client)
    with client_of(ENCODERS / "flux-picture") as client:
        check_images(client)


if __name__ == "__main__":
    main()
