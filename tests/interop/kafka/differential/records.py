"""Record batches of format 2."""

import gzip
import struct
import time
from typing import Any

from differential.pair import each
from differential.wire import Message, Reader, varint

# Too early to be taken for a broker's own clock, and too late for retention.
AN_HOUR_AGO = (int(time.time()) - 3600) * 1000
CODEC, GZIP, TRANSACTIONAL, CONTROL = 0x07, 0x01, 0x10, 0x20
# What the checksum covers, before the count of records.
CHECKED = {
    "Attributes": "h",
    "LastOffsetDelta": "i",
    "BaseTimestamp": "q",
    "MaxTimestamp": "q",
    "ProducerId": "q",
    "ProducerEpoch": "h",
    "BaseSequence": "i",
    "Count": "i",
}
CHECKED_LAYOUT = ">" + "".join(CHECKED.values())


def _crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def crc32c(data: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in data:
        crc = CRC_TABLE[(crc ^ byte) & 0xFF] ^ crc >> 8
    return crc ^ 0xFFFFFFFF


def batch(*records: str | dict[str, Any], **header: Any) -> Any:
    """A record is its value, or a dict of Key, Value, Timestamp, OffsetDelta and Headers.

    `header` overrides what would be right: any of `CHECKED`, and BaseOffset, PartitionLeaderEpoch,
    Magic and Crc. `Compress` is a function for the codec in Attributes; gzip needs none.
    """
    return each(_batch, [{"Value": it} if isinstance(it, str) else it for it in records], header)


def _signed(number: int) -> bytes:
    return varint(number << 1 ^ number >> 63)


def _sized(value: str | bytes | None) -> bytes:
    data = value.encode() if isinstance(value, str) else value
    return _signed(-1) if data is None else _signed(len(data)) + data


def _batch(records: list[dict[str, Any]], given: dict[str, Any]) -> bytes:
    times = [record.get("Timestamp", AN_HOUR_AGO) for record in records] or [-1]
    header: dict[str, Any] = {
        **dict.fromkeys(["BaseOffset", "Attributes"], 0),
        **dict.fromkeys(["PartitionLeaderEpoch", "ProducerId", "ProducerEpoch"], -1),
        "BaseSequence": -1,
        "Magic": 2,
        "LastOffsetDelta": len(records) - 1,
        "BaseTimestamp": times[0],
        "MaxTimestamp": max(times),
        "Count": len(records),
    }
    assert set(given) <= {*header, "Crc", "Compress"}, f"{list(given)} are not all in a batch"
    header |= given
    body = b""
    for index, record in enumerate(records):
        headers = record.get("Headers", [])
        parts = [b"\0", _signed(times[index] - times[0]), _signed(record.get("OffsetDelta", index))]
        parts += [_sized(record.get("Key")), _sized(record.get("Value")), _signed(len(headers))]
        body += _sized(b"".join(parts + [_sized(key) + _sized(value) for key, value in headers]))
    if "Compress" in header:
        body = header["Compress"](body)
    elif header["Attributes"] & CODEC == GZIP:
        body = gzip.compress(body, mtime=0)
    checked = struct.pack(CHECKED_LAYOUT, *(header[name] for name in CHECKED)) + body
    start = [
        header["BaseOffset"],
        9 + len(checked),
        header["PartitionLeaderEpoch"],
        header["Magic"],
    ]
    return struct.pack(">qiibI", *start, header.get("Crc", crc32c(checked))) + checked


def read_batches(data: bytes) -> list[Message]:
    """Passes over a last batch that is cut short, as clients do."""
    reader, batches = Reader(data), []
    while reader.left >= 12:
        offset, length = reader.unpack(">qi")
        if length > reader.left:
            break
        epoch, magic, crc = reader.unpack(">ibI")
        checked = reader.take(length - 9)
        assert crc == crc32c(checked), f"the batch at {offset} has a wrong checksum"
        rest = Reader(checked)
        found = Message(BaseOffset=offset, PartitionLeaderEpoch=epoch, Magic=magic)
        found.update(zip(CHECKED, rest.unpack(CHECKED_LAYOUT), strict=True))
        body, codec = rest.take(rest.left), found.Attributes & CODEC
        if codec > GZIP:
            found["Compressed"] = body
        else:
            rest = Reader(gzip.decompress(body) if codec else body)
            found["Records"] = [_read_record(rest, found) for _ in range(found.Count)]
        batches.append(found)
    return batches


def _read_record(reader: Reader, batch: Message) -> Message:
    def signed() -> int:
        number = reader.varint()
        return number >> 1 ^ -(number & 1)

    def sized() -> bytes | None:
        return None if (length := signed()) < 0 else reader.take(length)

    signed(), reader.take(1)
    timestamp, offset = batch.BaseTimestamp + signed(), batch.BaseOffset + signed()
    record = Message(Offset=offset, Timestamp=timestamp, Key=sized(), Value=sized())
    record["Headers"] = [(sized(), sized()) for _ in range(signed())]
    if batch.Attributes & CONTROL:
        record["MarkerVersion"], record["CoordinatorEpoch"] = struct.unpack(">hi", record.Value)
        del record["Value"]
    return record
