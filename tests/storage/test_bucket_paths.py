"""`s3://` paths, against a real server behind a proxy that breaks requests."""

import multiprocessing
import pickle
import random
import sys
import traceback
from pathlib import Path

import pytest

from hookline._buckets import objects, requests
from hookline._files import as_path, atomic_path
from hookline.errors import BucketError, DamagedFileError, InputError, MissingExtraError
from tests.buckets import FAULTS, SECRET

CONTENT = random.Random(0).randbytes(5000)


def test_a_bucket_path_lists_what_a_folder_would(bucket, tmp_path):
    names = ["a.json", "b c/1.bin", "b c/2.txt", "b c/d/3.bin", "bb/é+%41.bin"]
    remote = as_path(f"{bucket}/run/")
    for root in (remote, tmp_path):
        for name in names:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            with atomic_path(root / name) as temporary:
                temporary.write_bytes(name.encode())
        (root / "b c/2.txt").unlink()
    for pattern in ("*", "*/*.bin", "b c/*", "b*/d/[0-9].bin", "a.json", "none/*"):
        here, there = (
            sorted((str(p.relative_to(r)), p.is_file() and p.read_bytes()) for p in r.glob(pattern))
            for r in (tmp_path, remote)
        )
        assert here == there
    assert str(remote / "bb") == f"{bucket}/run/bb"
    assert remote == as_path(Path(f"{bucket}/run")) == pickle.loads(pickle.dumps(remote))
    assert not (remote / "b").exists()
    with pytest.raises(FileNotFoundError):
        (remote / "b c/2.txt").read_bytes()


def test_a_listing_goes_on_past_its_first_page(bucket):
    for name in "abcde":
        (as_path(bucket) / name).touch()
    for fields in ({}, {"Delimiter": "/"}):
        pages = objects.pages(as_path(bucket).address, MaxKeys=2, **fields)
        assert [one["Key"] for page in pages for one in page["Contents"]] == list("abcde")


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_any_request_ends_in_the_right_bytes(bucket, proxy, fault):
    for number in range(3):
        path, seen = as_path(f"{bucket}/{number}"), iter(range(99))
        proxy.fail(fault, when=lambda request: next(seen) == number)  # noqa: B023
        path.write_bytes(CONTENT)
        proxy.fail(fault)
        assert path.read_bytes() == CONTENT
    proxy.fail(fault)
    path.read_into(100, part := bytearray(900))
    assert (part == CONTENT[100:1000]) == (fault != "flip_reply")  # A store checks its own ranges.
    proxy.fail(fault)
    assert [entry.st_size for entry in path.parent.listing().values()] == [5000] * 3
    assert proxy.faults[fault] == 8


def test_a_server_that_ignores_content_md5_still_commits_no_flipped_byte(bucket, proxy):
    proxy.fail("flip_request", 2, lambda request: request.headers.pop("content-md5", None))
    (path := as_path(f"{bucket}/a")).write_bytes(CONTENT)
    assert proxy.faults["flip_request"] == 2
    assert proxy.directly("GET", str(path)[4:])[2] == CONTENT


def test_a_large_file_goes_up_in_parts(bucket, proxy, tmp_path, monkeypatch):
    monkeypatch.setattr(objects, "PART_BYTES", 5 << 20)
    (tmp_path / "a").write_bytes(content := CONTENT * 1100)
    (path := as_path(f"{bucket}/a")).upload(tmp_path / "a")
    assert sum("partNumber" in request.path for request in proxy.requests) == 2
    assert path.read_bytes() == content


def test_only_what_the_bucket_really_holds_is_called_damage(bucket, proxy, monkeypatch):
    (path := as_path(f"{bucket}/a")).write_bytes(CONTENT)
    for start in (4990, 6000):
        with pytest.raises(DamagedFileError, match="cut short"):
            path.read_into(start, bytearray(20))
    monkeypatch.setenv("HOOKLINE_RETRY_SECONDS", "0.1")
    proxy.rates = {"flip_reply": 1}
    with pytest.raises(BucketError, match="altered on the way"):
        path.read_bytes()


@pytest.mark.filterwarnings("ignore:os.fork:RuntimeWarning")  # If a test has started JAX.
def test_a_forked_child_makes_its_own_connections(bucket):
    (path := as_path(f"{bucket}/a")).write_bytes(b"parent")
    copy = path.with_name("b")
    child = multiprocessing.get_context("fork").Process(
        target=lambda: copy.write_bytes(path.read_bytes())
    )
    child.start()
    child.join(30)
    assert copy.read_bytes() == b"parent"


def test_errors_give_the_remedy_and_no_credential(bucket, proxy, monkeypatch):
    with pytest.raises(BucketError, match="Create the bucket"):
        as_path(f"{bucket}-not/a").exists()
    monkeypatch.setenv("HOOKLINE_RETRY_SECONDS", "0.1")
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url.replace("//", f"//me:{SECRET[::-1]}@"))
    proxy.rates = {"cut_request": 1}
    for url in (
        f"{bucket}/a",
        f"s3://me:{SECRET}@b/a",
        f"s3://me:a/{SECRET}@b",
        f"gs://{SECRET}@b",
    ):
        with pytest.raises((InputError, BucketError), match="AWS_ENDPOINT_URL") as caught:
            as_path(url).read_bytes()
        shown = "".join(traceback.format_exception(caught.value))
        assert SECRET not in shown
        assert SECRET[::-1] not in shown


def test_a_url_without_a_bucket_is_no_folder(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "s3://bucket/" in cli("convert", tmp_path, "--out", "s3://").err
    assert not list(tmp_path.iterdir())


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(requests, "_systems", {})
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(MissingExtraError, match=r"\[s3\]"):
        as_path("s3://bucket/a").exists()
