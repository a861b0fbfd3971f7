"""The rows of a Parquet or Arrow file, within a limit on memory."""

import contextlib
import functools
import io
import itertools
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import ipc, parquet

from turnout._core import InputError
from turnout._helper.arrow_values import objects_of, size_of
from turnout._helper.limits import (
    DECODING_BYTES,
    DECODING_BYTES_PER_BYTE,
    LONGEST_RECORD,
    MOST_VALUES,
    TOO_DEEP,
    TOO_LONG,
    TOO_MANY_VALUES,
)
from turnout._helper.lines import FaultAt, Placed, damage, unpacked
from turnout._helper.memory import growing_by_at_most

_BATCH_ROWS, _BATCH_BYTES = 256, 1 << 20
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def _parquet_batches(file: io.BufferedIOBase) -> Iterator[pyarrow.RecordBatch]:
    # Without these options, a whole row group is held at once.
    table = parquet.ParquetFile(file, pre_buffer=False, buffer_size=1 << 16)
    for index in range(table.num_row_groups):
        group = table.metadata.row_group(index)
        rows = _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
        batches = functools.partial(table.iter_batches, row_groups=[index], use_threads=False)
        done = 0
        with contextlib.suppress(MemoryError):
            for batch in batches(min(max(rows, 1), _BATCH_ROWS)):
                yield batch
                done += len(batch)
            continue
        # A group's size counts a text once, however many rows repeat it.
        yield from itertools.islice(batches(1), done, None)


def _arrow_batches(file: io.BufferedIOBase) -> Iterator[pyarrow.RecordBatch]:
    options = ipc.IpcReadOptions(use_threads=False)
    is_stream = file.read(4) == _END_OF_STREAM[:4]  # Each of a stream's messages starts so.
    file.seek(0)
    reader = (ipc.open_stream if is_stream else ipc.open_file)(file, options=options)
    for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
        batch.validate(full=True)  # Its offsets are otherwise followed as they are.
        for start in range(0, len(batch), _BATCH_ROWS):
            yield batch.slice(start, _BATCH_ROWS)
    file.seek(-len(_END_OF_STREAM), io.SEEK_END)
    if is_stream and file.read() != _END_OF_STREAM:  # pyarrow lets it end after any batch.
        raise pyarrow.ArrowInvalid("its end is missing")


def _rows(batch: pyarrow.RecordBatch, first: int, is_raw: bool) -> Iterator[list[Any]]:
    """Halves what is too large or at fault, until it fits or is one row."""
    try:
        array = batch.to_struct_array()
        values, characters = size_of(array)
        if values > MOST_VALUES or characters > LONGEST_RECORD:
            raise InputError(TOO_MANY_VALUES if values > MOST_VALUES else TOO_LONG)
        yield batch.to_pylist() if is_raw else objects_of(array, drops_nulls=False)
        return
    except MemoryError:  # A dictionary's or a run's one text is copied for each row.
        if len(batch) <= 1:
            raise
    except RecursionError:
        cause = TOO_DEEP
    except json.JSONDecodeError as error:
        cause = f"a value of the type JSON is not valid JSON ({error})"
    except UnicodeError:
        cause = "a string is not UTF-8 text; save the file again"
    except (InputError, ValueError, OverflowError) as error:
        cause = str(error)
    if len(batch) <= 1:
        raise FaultAt(f"row {first}", cause)
    half = len(batch) // 2
    yield from _rows(batch[:half], first, is_raw)
    yield from _rows(batch[half:], first + half, is_raw)


def _lists_of_rows(path: Path, is_parquet: bool, is_raw: bool) -> Iterator[list[Any]]:
    with unpacked(path) as stream:
        file: io.BufferedIOBase = stream
        if not stream.seekable():  # Both formats are read out of order.
            shutil.copyfileobj(stream, file := io.BytesIO())
            file.seek(0)
        first = 1
        for batch in (_parquet_batches if is_parquet else _arrow_batches)(file):
            yield from _rows(batch, first, is_raw)
            first += len(batch)


def arrow_records(path: Path, is_parquet: bool, is_raw: bool) -> Iterator[Placed]:
    allowance = DECODING_BYTES + DECODING_BYTES_PER_BYTE * path.stat().st_size
    lists, number = _lists_of_rows(path, is_parquet, is_raw), 0
    while True:
        try:
            # pyarrow tells the size of a page or of a run of repeats only by allocating it.
            with growing_by_at_most(allowance):
                rows = next(lists, None)
        except MemoryError as error:
            raise FaultAt(
                f"row {number + 1}",
                f"decoding it and the rows stored with it needs more memory than there is, or "
                f"than the limit of {allowance >> 20} MiB; split records of over {LONGEST_RECORD} "
                "characters, and save fewer rows in a group",
            ) from error
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            kind = "Parquet" if is_parquet else "Arrow"
            raise damage(f"after row {number}", kind, error) from error
        if rows is None:
            return
        for row in rows:
            number += 1
            yield f"row {number}", row
