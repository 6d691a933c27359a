"""Data for the Hugging Face examples that needs no download: Python's own reference, and its library's source."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics


def tokenize_reference(tokenizer, length: int) -> list[dict[str, list[int]]]:
    ids = tokenizer("\n".join(topics.values()), verbose=False).input_ids
    chunks = (ids[start : start + length] for start in range(0, len(ids) - length, length))
    return [{"input_ids": chunk, "labels": chunk} for chunk in chunks]


def build_classification_rows(tokenizer) -> list[dict]:
    """Return tokenized lines, each with the label 0 for prose or 1 for code."""
    prose = [line for line in topics["specialnames"].splitlines() if len(line) > 55 and "(" not in line]
    code = [line for line in Path(argparse.__file__).read_text().splitlines() if " = " in line]
    lines = (line for pair in zip(prose, code, strict=False) for line in pair)
    return [{**tokenizer(line.strip(), truncation=True), "label": index % 2} for index, line in enumerate(lines)]


def parse_options(description: str, model: str, rate: float) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model", nargs="?", default=model, help="a Hub id or a directory")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--rate", type=float, default=rate)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--output", default="trained")
    return parser.parse_args()
