"""Writing prepared files without the tokenizer, as docs/dev/formats.md describes them."""

import json

import numpy as np
from chats import prepared, write_jsonl

_notes = {}


def note_for(model):
    """What ties a prepared file to the model's tokenizer. All chat models here have the same."""
    if not _notes:
        prepared(model, model.parent / "note", write_jsonl(model.parent / "note.jsonl", ["Text"]))
        raw = (model.parent / "note/note.jsonl.tokens").read_bytes()
        _notes.update(json.loads(raw[raw.index(b'{"') :]))
    return json.dumps(_notes).encode()


def write_prepared(path, documents, model, are_chats=True, goes_on=()):
    """`documents` are (ids, whether each is trained). After those in `goes_on`, the record does."""
    tokens = [
        id + 2**31 * (not is_on) for each in documents for id, is_on in zip(*each, strict=True)
    ]
    ends = np.cumsum([len(ids) for ids, _ in documents]).astype("<u8")
    ends[list(goes_on)] += np.uint64(2**62)
    note = note_for(model)
    header = np.array([2 if goes_on else 1, are_chats, len(tokens), len(ends), len(note)], "<u8")
    parts = (header, np.array(tokens, "<u4"), ends)
    path.write_bytes(b"turnout\0" + b"".join(part.tobytes() for part in parts) + note)
    return path
