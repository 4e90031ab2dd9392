#!/usr/bin/env python3
"""Runs a small task of lm-eval through `serve` and through transformers, both in f32, and compares
each log-likelihood. It needs `lm-eval[api]`, transformers and torch.

usage: compare_lm_eval.py BINARY [CKPT]
"""

import json
import sys
import tempfile
from pathlib import Path

import lm_eval
from serving import SMOLLM2, served

TOLERANCE = 2e-3


def write_task(folder: Path) -> dict[str, object]:
    """Sums, after more and more examples, so that long prompts share their starts."""
    data = folder / "sums.jsonl"
    with data.open("w") as file:
        for n in range(16):
            examples = "".join(f"Q: What is {k} plus {k}?\nA: {2 * k} €\n" for k in range(n))
            choices = [f"{n + 3} €", f"about {n}", "Zürich"]
            print(
                json.dumps({"text": f"{examples}Q: What is {n} plus 3?\nA:", "choices": choices}),
                file=file,
            )
    return {
        "task": "sums",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
    }


def scores(model: str, arguments: str, task: dict[str, object]) -> list[tuple[float, bool]]:
    """Each log-likelihood, and whether greedy decoding would give that text."""
    result = lm_eval.simple_evaluate(model, arguments, [dict(task)], batch_size=4, device="cpu")
    return [pair for sample in result["samples"]["sums"] for pair in sample["filtered_resps"]]


def main() -> None:
    binary, checkpoint = Path(sys.argv[1]), [*sys.argv[2:], SMOLLM2][0]
    with tempfile.TemporaryDirectory() as folder:
        task = write_task(Path(folder))
        with served(binary, checkpoint, "--dtype=f32") as port:
            url = f"http://127.0.0.1:{port}/v1/completions"
            ours = scores("local-completions", f"model={checkpoint},base_url={url}", task)
        theirs = scores("hf", f"pretrained={checkpoint},dtype=float32", task)
    pairs = list(zip(ours, theirs, strict=True))
    error = max(abs(a[0] - b[0]) for a, b in pairs)
    print(f"{len(pairs)} log-likelihoods differ by at most {error:.1e}")
    sys.exit(error > TOLERANCE or any(a[1] != b[1] for a, b in pairs))


if __name__ == "__main__":
    main()
