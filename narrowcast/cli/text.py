"""Reads files of text or chats, cuts them into batches, and checks that a model can take those."""

import io
import json
from pathlib import Path
from typing import Any

import torch

Document = str | list[dict[str, Any]]  # text, or a chat's messages

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
EXPECTED = 'give JSON Lines, each {"text": "..."} or {"messages": [{"role": "user", "content": "..."}]}'
BATCH_TOKENS = 4096
# Of a long file, only a sample is tokenized: pieces of this size, with this much for each token wanted.
PIECE_CHARACTERS, CHARACTERS_A_TOKEN = 1 << 16, 64


def read_documents(path: Path) -> list[Document]:
    """A file is JSON Lines if it is named so, or if it starts with a JSON object's first key."""
    text = _read_text(path)
    if path.suffix.lower() in JSON_SUFFIXES or text.lstrip().startswith('{"'):
        lines = enumerate(text.split("\n"), 1)
        documents = [_parse(line, f"line {number} of {path}") for number, line in lines if line.strip()]
    else:
        documents = [text]
    if not (documents := [each for each in documents if not isinstance(each, str) or each.strip()]):
        raise ValueError(f"{path} is empty; give text like that which the model will read")
    return documents


def _read_text(path: Path) -> str:
    data = path.read_bytes()  # once, since it may be a pipe
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not text in UTF-8 (at byte {error.start}); unpack or convert it"
        ) from None
    if "\0" in text:
        raise ValueError(f"{path} is binary; give text in UTF-8")
    return text


def _parse(line: str, where: str) -> Document:
    try:
        record = json.loads(line)
        json.dumps(record, ensure_ascii=False).encode()  # no tokenizer takes half a surrogate pair
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} is not JSON ({getattr(error, 'msg', error)}); {EXPECTED}") from None
    document = record.get("messages") or record.get("text") if isinstance(record, dict) else record
    if isinstance(document, str):
        return document
    if not (document and isinstance(document, list) and all(map(_is_message, document))):
        raise ValueError(f"{where} has neither text nor messages; {EXPECTED}")
    return document


def _is_message(message: object) -> bool:
    return (
        isinstance(message, dict) and "role" in message and bool(message.keys() & {"content", "tool_calls"})
    )


def make_batches(
    documents: list[Document], tokenizer: Any, max_tokens: int, length: int
) -> list[torch.Tensor]:
    """Windows of `length` tokens. They are spread evenly over the documents, as are those of each batch."""
    texts = [as_text(each, tokenizer) for each in documents]
    pieces = [t[i : i + PIECE_CHARACTERS] for t in texts for i in range(0, len(t), PIECE_CHARACTERS)]
    pieces = pieces[:: max(sum(map(len, pieces)) // (CHARACTERS_A_TOKEN * max_tokens), 1)]
    encoded = tokenizer(pieces, add_special_tokens=False, verbose=False).input_ids
    tokens = torch.tensor([token for piece in encoded for token in piece], dtype=torch.int64)
    # A model that is used to a first token of its own gets one in each window.
    start = [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]
    if (length := min(min(length, max_tokens) - len(start), len(tokens))) < 1:
        raise ValueError("there are no tokens to calibrate on; give more text, or allow more tokens")
    windows = tokens.unfold(0, length, length)
    windows = torch.cat([tokens.new_tensor(start).expand(len(windows), -1), windows], 1)
    count = min(len(windows), max_tokens // windows.shape[1])
    windows = windows[torch.arange(count) * len(windows) // count]
    batches = -(-count // max(BATCH_TOKENS // windows.shape[1], 1))
    return [windows[i::batches].contiguous() for i in range(batches)]


def as_text(document: Document, tokenizer: Any) -> str:
    if isinstance(document, str):
        return document
    try:
        return str(tokenizer.apply_chat_template(document, tokenize=False))
    except Exception as error:  # a template may raise anything
        raise ValueError(f"the tokenizer cannot lay out a chat ({error}); give it as text") from error


def check_takes_windows(model: Any, length: int, needs_head: bool) -> None:
    from ..generation import max_positions  # needs the optional transformers

    name = type(model).__name__
    if model.config.is_encoder_decoder:
        raise ValueError(
            f"{name} needs inputs for its encoder and its decoder, and a file of text gives one; "
            "to calibrate it, give narrowcast.from_pretrained dicts of both"
        )
    if needs_head and model.get_output_embeddings() is None:
        raise ValueError(f"{name} has no head that predicts tokens, so it has no KL divergence to measure")
    if (limit := max_positions(model)) and limit < length:
        raise ValueError(f"{name} has {limit} positions, but a window has {length}; lower --window-tokens")
