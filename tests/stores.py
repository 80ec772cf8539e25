"""Small stores, and ways to damage their files."""

import json
import shutil
from pathlib import Path

import torch

import hookline as hl
from hookline._sealed import json_checksum


def write(path, columns, *, step=None, **options):
    """Write `columns` (a tensor means column "x") `step` rows at a time, and open the store."""
    columns = columns if isinstance(columns, dict) else {"x": columns}
    count = len(next(iter(columns.values())))
    with hl.StoreWriter(path, **options) as writer:
        for start in range(0, count, step or count):
            writer.append({n: rows[start : start + (step or count)] for n, rows in columns.items()})
    return hl.open_store(path)


def assert_same_rows(first, second, **tolerance):
    first, second = hl.open_store(first), hl.open_store(second)
    assert first.columns == second.columns
    for name in first.columns:
        torch.testing.assert_close(
            first[name][:], second[name][:], **{"atol": 0, "rtol": 0} | tolerance
        )
    assert first.fingerprint == second.fingerprint
    assert hl.describe(first)["left_out"] == hl.describe(second)["left_out"]


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def reseal(path, change):
    """Change a sealed JSON file and give it a valid checksum, as a faulty writer would."""
    fields = json.loads(path.read_text())
    del fields["checksum"]
    change(fields)
    path.write_text(json.dumps({**fields, "checksum": json_checksum(fields)}))


def as_version_1(path):
    """Take from a finished store all that version 1 of the format lacked."""

    def strip(fields):
        fields["version"] = 1
        fields.pop("documents_checksum", None)
        for shard in fields.get("shards") or [fields["shard"]]:
            del shard["blocks_checksum"]

    for file in (path / "manifest.json", *(path / "records").iterdir()):
        reseal(file, strip)
    shutil.rmtree(path / "checksums")
    (path / "documents.bin").unlink(missing_ok=True)
    return path


def upload(folder, bucket, proxy):
    """Copy a folder as another program would, and return its URL."""
    for file in filter(Path.is_file, folder.rglob("*")):
        key = f"{bucket.removeprefix('s3:/')}/{file.relative_to(folder.parent)}"
        assert proxy.directly("PUT", key, file.read_bytes())[0] == 200
    return f"{bucket}/{folder.name}"
