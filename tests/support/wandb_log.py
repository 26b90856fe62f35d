"""Read back what an offline wandb run recorded."""

import json
import struct

from wandb.proto.wandb_internal_pb2 import Record

BLOCK = 32_768


def read_log(path):
    """A .wandb file is a 7-byte header, then protobuf records in LevelDB's log framing."""
    data, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if BLOCK - at % BLOCK < 7:
            at += BLOCK - at % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # a whole record, or the last piece of one
            yield Record.FromString(pending)
            pending = b""


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
