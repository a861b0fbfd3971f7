"""Sequences of which only some tokens are trained, for turnout and for transformers."""

import torch
from turnout._helper.prepared_file import UNTRAINED, Kind, PreparedWriter

IGNORED = -100  # PyTorch's ignore_index.


def write_masked(path, sequences, labels):
    """Each sequence is a chat. Its tokens are trained where their labels are not IGNORED."""
    with path.open("wb") as file:
        writer = PreparedWriter(file)
        for chat in torch.where(labels == IGNORED, sequences + UNTRAINED, sequences):
            writer.add(chat.tolist())
        writer.finish(Kind.CHATS, {})
    return path
