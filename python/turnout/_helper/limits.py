"""How much a record may hold. docs/limits.md lists these with the engine's own limits."""

# Parquet and Arrow are decoded a page or a batch at once, which is large only in a large file.
DECODING_BYTES, DECODING_BYTES_PER_BYTE = 1 << 30, 16
LONGEST_RECORD = 1 << 25  # Characters.
DEEPEST_NESTING = 64
MOST_VALUES = 1_000_000
MOST_MESSAGES = 4096  # Finding the replies takes time in their square.

TOO_LONG = f"the record is longer than the limit of {LONGEST_RECORD} characters; split it"
TOO_DEEP = f"the record nests deeper than the limit of {DEEPEST_NESTING}; is it the right file?"
TOO_MANY_VALUES = f"the record has more values than the limit of {MOST_VALUES}; drop unused fields"
