"""Kafka's wire format, driven by the message specifications inside Kafka's own client jar.

A message is a dict with the specification's field names. An error code is its name.
"""

import functools
import json
import re
import struct
import uuid
import zipfile
from dataclasses import dataclass
from typing import Any

from harness.jvm import BUILD

NIL = uuid.UUID(int=0)
NUMBERS = {
    "bool": ">?",
    "int8": ">b",
    "int16": ">h",
    "uint16": ">H",
    "int32": ">i",
    "int64": ">q",
    "float64": ">d",
}


class Message(dict[str, Any]):
    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"there is no {name} in {self}")
        return self[name]


@dataclass(frozen=True)
class Field:
    name: str
    type: str
    versions: range
    nullable: range
    flexible: range
    tag: int | None
    default: Any
    fields: tuple["Field", ...]


@dataclass(frozen=True)
class Spec:
    key: int
    versions: range
    flexible: range
    fields: tuple[Field, ...]


@functools.cache
def _jar() -> zipfile.ZipFile:
    (path,) = (BUILD / "java/lib").glob("kafka-clients-*.jar")
    return zipfile.ZipFile(path)


@functools.cache
def _error_names() -> dict[int, str]:
    """The constants of the enum lie in its class file in the order of their codes."""
    compiled = _jar().read("org/apache/kafka/common/protocol/Errors.class")
    strings = re.findall(rb"\x01\x00([\x04-\x40])([A-Z_]{4,})", compiled)
    names = dict(enumerate((text.decode() for (size,), text in strings if len(text) == size), -1))
    assert (names[0], names[100]) == ("NONE", "UNKNOWN_TOPIC_ID")
    return names


def _versions(text: str) -> range:
    if text == "none":
        return range(0)
    first, _, last = text.rstrip("+").partition("-")
    return range(int(first), 1 << 15 if text.endswith("+") else int(last or first) + 1)


def _default(kind: str, given: Any) -> Any:
    if given == "null" or kind == "records":
        return None
    if kind == "bool":
        return given in ("true", True)
    if kind in NUMBERS:
        return int(str(given or 0), 0)
    if kind.startswith("[]"):
        return []
    return {"string": given or "", "bytes": b"", "uuid": NIL}.get(kind, {})


@functools.cache
def spec(name: str) -> Spec:
    text = _jar().read(f"common/message/{name}.json").decode()
    source = json.loads(re.sub(r"^\s*//.*$", "", text, flags=re.MULTILINE))
    common = {each["name"]: each["fields"] for each in source.get("commonStructs", [])}

    def field(source: dict[str, Any]) -> Field:
        kind = source["type"]
        return Field(
            name=source["name"][0].upper() + source["name"][1:],
            type=kind,
            versions=_versions(source["versions"]),
            nullable=_versions(source.get("nullableVersions", "none")),
            flexible=_versions(source.get("flexibleVersions", "0+")),
            tag=source.get("tag"),
            default=_default(kind, source.get("default")),
            fields=tuple(map(field, source.get("fields") or common.get(kind.lstrip("[]"), []))),
        )

    return Spec(
        source.get("apiKey", -1),
        _versions(source["validVersions"]),
        _versions(source.get("flexibleVersions", "none")),
        tuple(map(field, source.get("fields", []))),
    )


@functools.cache
def api_name(key: int) -> str:
    names = re.findall(r"common/message/(\w+)Request\.json", " ".join(_jar().namelist()))
    return str(next(name for name in names if spec(f"{name}Request").key == key))


def varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)


class Reader:
    def __init__(self, data: bytes):
        self._data, self._at = data, 0

    @property
    def left(self) -> int:
        return len(self._data) - self._at

    def take(self, count: int) -> bytes:
        assert 0 <= count <= self.left, f"{count} bytes are wanted, and {self.left} are left"
        self._at += count
        return self._data[self._at - count : self._at]

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def varint(self) -> int:
        (byte,) = self.take(1)
        return byte if byte < 0x80 else byte & 0x7F | self.varint() << 7


class Codec:
    """One message at one version."""

    def __init__(self, name: str, version: int):
        self._spec, self._version = spec(name), version
        self.is_flexible = version in self._spec.flexible

    def encode(self, message: dict[str, Any]) -> bytes:
        """Fields that the version lacks are left out, and those not given have their defaults."""
        return self._write_struct(self._spec.fields, message)

    def decode(self, reader: Reader) -> Message:
        return self._read_struct(self._spec.fields, reader)

    def _present(self, fields: tuple[Field, ...]) -> list[Field]:
        return [field for field in fields if self._version in field.versions]

    def _write_struct(self, fields: tuple[Field, ...], message: dict[str, Any]) -> bytes:
        known = [field.name for field in fields]
        assert set(message) <= set(known), f"{list(message)} are not all among {known}"
        plain, tagged = [], []
        for field in self._present(fields):
            data = self._write(field, field.type, message.get(field.name, field.default))
            if field.tag is None:
                plain.append(data)
            elif field.name in message:
                tagged.append(varint(field.tag) + varint(len(data)) + data)
        return b"".join([*plain, varint(len(tagged)), *tagged] if self.is_flexible else plain)

    def _write(self, field: Field, kind: str, value: Any) -> bytes:
        if kind in NUMBERS:
            return struct.pack(NUMBERS[kind], value)
        if kind == "uuid":
            return bytes(value.bytes)
        if kind.startswith("[]"):
            elements = [self._write(field, kind[2:], each) for each in value or []]
            return self._write_length(field, kind, value) + b"".join(elements)
        if not field.fields:
            data = value.encode() if isinstance(value, str) else value
            return self._write_length(field, kind, data) + (data or b"")
        if not self._has_presence_byte(field):
            return self._write_struct(field.fields, value)
        return b"\xff" if value is None else b"\x01" + self._write_struct(field.fields, value)

    def _write_length(self, field: Field, kind: str, value: Any) -> bytes:
        length = -1 if value is None else len(value)
        if self.is_flexible and self._version in field.flexible:
            return varint(length + 1)
        return struct.pack(">h" if kind == "string" else ">i", length)

    def _has_presence_byte(self, field: Field) -> bool:
        return self._version in field.nullable and not field.type.startswith("[]")

    def _read_struct(self, fields: tuple[Field, ...], reader: Reader) -> Message:
        message, tagged = Message(), {}
        for field in self._present(fields):
            if field.tag is None:
                message[field.name] = self._read(field, field.type, reader)
            else:
                tagged[field.tag] = field
                absent = Reader(self._write(field, field.type, field.default))
                message[field.name] = self._read(field, field.type, absent)
        for _ in range(reader.varint() if self.is_flexible else 0):
            field = tagged[reader.varint()]
            message[field.name] = self._read(
                field, field.type, Reader(reader.take(reader.varint()))
            )
        return message

    def _read(self, field: Field, kind: str, reader: Reader) -> Any:
        if kind in NUMBERS:
            (number,) = reader.unpack(NUMBERS[kind])
            return _error_names()[number] if field.name.endswith("ErrorCode") else number
        if kind == "uuid":
            return uuid.UUID(bytes=reader.take(16))
        if field.fields and not kind.startswith("[]"):
            is_null = self._has_presence_byte(field) and reader.take(1) == b"\xff"
            return None if is_null else self._read_struct(field.fields, reader)
        if self.is_flexible and self._version in field.flexible:
            length = reader.varint() - 1
        else:
            (length,) = reader.unpack(">h" if kind == "string" else ">i")
        if length < 0:
            assert self._version in field.nullable, f"{field.name} is null, which it may not be"
            return None
        if kind.startswith("[]"):
            return [self._read(field, kind[2:], reader) for _ in range(length)]
        return reader.take(length).decode() if kind == "string" else reader.take(length)
