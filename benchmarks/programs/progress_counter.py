"""Reports a program's progress to throughput.py, through the memory-mapped file `item_count`."""

import json
import mmap
import struct
import sys
from functools import cache
from pathlib import Path


@cache
def get_settings():
    return json.loads(sys.argv[1])


@cache
def _map_counter_file():
    with Path("item_count").open("r+b") as file:
        return mmap.mmap(file.fileno(), 8)


def increment_counter(item_count):
    counter_buffer = _map_counter_file()
    counter_buffer[:] = struct.pack("q", struct.unpack("q", counter_buffer)[0] + item_count)


def count_items_until_killed(iterate_epoch, get_item_count, warmup_batch_count):
    """Count the items in each batch of `iterate_epoch()`, in an infinite loop over epochs.

    The first `warmup_batch_count` batches start workers and fill caches. They are not counted,
    unless the setting `count_warmup` is true.
    """
    remaining_warmup_count = 0 if get_settings().get("count_warmup") else warmup_batch_count
    while True:
        for batch in iterate_epoch():
            remaining_warmup_count -= 1
            if remaining_warmup_count < 0:
                increment_counter(get_item_count(batch))
