"""Hookline's own SAE files, and finding an SAE by its path or hub name."""

import errno
import json
import os
import resource
import shutil
import signal
import socket
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub
import pytest
import torch

from hookline._sealed import json_checksum
from hookline.coders import Provenance, SparseAutoencoder, SparseAutoencoderConfig
from hookline.errors import DamagedFileError, InputError, WriteError

SAMPLE = Path(__file__).parent.parent / "samples" / "sae-v1"
ORIGIN = Provenance(
    model="a/b", revision="c", site="h.2", store_fingerprint="d", holdout=0.1, seed=3
)
KINDS = {"relu": {}, "topk": {"k": 3}, "batchtopk": {"k": 3}, "jumprelu": {}, "gated": {}}


def make(architecture="topk", **options):
    """An SAE in which no weight is zero or equal to another."""
    options = KINDS[architecture] | options
    sae = SparseAutoencoder(SparseAutoencoderConfig(6, 12, architecture=architecture, **options))
    for tensor in sae.state_dict().values():
        tensor.normal_()
    sae.provenance = ORIGIN
    return sae.eval()


def assert_same(found, expected):
    assert (found.config, found.provenance) == (expected.config, expected.provenance)
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


def reseal(path, change):
    fields = json.loads(path.read_text())
    del fields["checksum"]
    change(fields)
    path.write_text(json.dumps({**fields, "checksum": json_checksum(fields)}))


@pytest.mark.parametrize("architecture", KINDS)
@pytest.mark.parametrize(("components", "dtype"), [(None, torch.float32), (2, torch.bfloat16)])
def test_round_trip(tmp_path, architecture, components, dtype):
    sae = make(architecture, n_components=components).to(dtype)
    sae.save(tmp_path / "new" / "sae")
    assert_same(SparseAutoencoder.load(tmp_path / "new" / "sae"), sae)
    files = sorted((tmp_path / "new" / "sae").iterdir())
    assert [file.name for file in files] == ["sae.json", "weights.safetensors"]
    assert files[0].stat().st_mode == files[1].stat().st_mode
    for file in files:
        assert_same(SparseAutoencoder.load(str(file)), sae)


def test_version_1_still_opens():
    sae = SparseAutoencoder.load(SAMPLE)
    latents, decoded = sae(torch.tensor([4.0, 3, 5]))
    assert latents.tolist() == [3, 0, 0, 2]
    assert decoded.tolist() == [5, 3, 2.5]
    assert (sae.provenance.site, sae.provenance.seed, sae.config.k) == ("h.0", 7, 2)


@pytest.mark.parametrize("format", ["hookline", "saelens", "sparsify"])
def test_another_sae_is_replaced_only_when_asked(tmp_path, format):
    first, second = make(), make()
    first.save(tmp_path, format)
    (tmp_path / "README.md").write_text("mine")
    first.save(tmp_path, format)
    with pytest.raises(InputError, match="overwrite=True"):
        second.save(tmp_path, format)
    loaded = SparseAutoencoder.load(tmp_path)
    second.save(tmp_path, format, overwrite=True)
    assert_same(loaded, first)
    assert_same(SparseAutoencoder.load(tmp_path), second)
    assert len(list(tmp_path.iterdir())) == 3
    for other in {"hookline", "saelens", "sparsify"} - {format}:
        with pytest.raises(InputError, match="other files"):
            first.save(tmp_path, other, overwrite=True)


def test_other_files_are_never_overwritten(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"notes\.txt"):
        make().save(tmp_path, overwrite=True)
    with pytest.raises(InputError, match="is a file"):
        make().save(tmp_path / "notes.txt")
    with pytest.raises(InputError, match="hookline, saelens, sparsify"):
        make().save(tmp_path / "new", "onnx")
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_weights_that_are_not_finite_are_not_saved(tmp_path):
    sae = make()
    sae.tied_bias.data[0] = 8e5
    with pytest.raises(InputError, match=r"tied_bias.*bfloat16"):
        sae.half().save(tmp_path)


@pytest.mark.parametrize("format", ["hookline", "saelens"])
@pytest.mark.parametrize("renames", [0, 1])
def test_a_crash_never_leaves_a_mixed_pair(tmp_path, monkeypatch, format, renames):
    make(k=2).save(tmp_path, format)
    replace, done, sae = Path.replace, [], make(k=5)

    def crashing(self, target):
        if target.parent == tmp_path:
            if len(done) == renames:
                raise KeyboardInterrupt
            done.append(target)
        return replace(self, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", crashing)
        with pytest.raises(KeyboardInterrupt):
            sae.save(tmp_path, format, overwrite=True)
    with pytest.raises(DamagedFileError, match=r"\.json"):
        SparseAutoencoder.load(tmp_path)
    sae.save(tmp_path, format, overwrite=True)
    assert_same(SparseAutoencoder.load(tmp_path), sae)


def test_a_full_disk_keeps_the_old_sae(tmp_path):
    old = make()
    old.save(tmp_path)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    try:
        with pytest.raises(WriteError, match=f"{tmp_path}.*Free some disk space"):
            make().save(tmp_path, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert_same(SparseAutoencoder.load(tmp_path), old)
    assert len(list(tmp_path.iterdir())) == 2


def test_a_read_only_folder_is_named(tmp_path, monkeypatch):
    def refuse(*_, **__):  # Permissions would not stop root.
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(Path, "mkdir", refuse)
    with pytest.raises(WriteError, match=f"{tmp_path}.*writable"):
        make().save(tmp_path)


@pytest.mark.parametrize("name", ["sae.json", "weights.safetensors"])
def test_any_damage_names_the_file(tmp_path, name):
    path = shutil.copytree(SAMPLE, tmp_path / "sae") / name
    content = path.read_bytes()
    altered = [
        content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :]
        for at in range(0, len(content), 7)
    ]
    for damaged in [b"", content[:-2], content + b"x", *altered]:
        path.write_bytes(damaged)
        with pytest.raises((DamagedFileError, InputError), match=f"{name}.*(Restore|Upgrade)"):
            SparseAutoencoder.load(path.parent)
    path.unlink()
    with pytest.raises(DamagedFileError, match=f"{name}.*Restore"):
        SparseAutoencoder.load(path.parent)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.update(version=4), "version 4.*Upgrade"),
        (lambda f: f.update(format="hookline-probe"), r"sae\.json is inconsistent"),
        (lambda f: f["config"].update(n_learned_features=10**13), "has shape"),
        (lambda f: f["config"].update(architecture="jumprelu"), "lacks threshold"),
        (lambda f: f["config"].update(k=99), r"sae\.json.*k is 99"),
        (lambda f: f["weights"].update(file="../other"), r"sae\.json.*weights\.file"),
    ],
)
def test_an_inconsistent_config_is_refused(tmp_path, change, message):
    reseal(shutil.copytree(SAMPLE, tmp_path / "sae") / "sae.json", change)
    with pytest.raises((DamagedFileError, InputError), match=message):
        SparseAutoencoder.load(tmp_path / "sae")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub with one repository, `owner/saes`, that serves the files in the folder it returns."""
    served, cache = tmp_path / "served", tmp_path / "cache"

    def list_repo_files(repository, revision):
        return [str(file.relative_to(served)) for file in served.rglob("*") if file.is_file()]

    def snapshot_download(repository, revision, allow_patterns):
        if repository != "owner/saes" or revision not in (None, "v2"):
            raise OSError("404 Client Error.\nRequest id")
        for file in list_repo_files(repository, revision):
            if any(fnmatch(file, pattern) for pattern in allow_patterns):
                (cache / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(served / file, cache / file)
        return str(cache)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_repo_files)
    monkeypatch.chdir(tmp_path)
    return served


def test_a_hub_name_fetches_only_its_sae(hub):
    saes = {"": make(), "layers.1": make(), "deep/layers[2]": make()}
    for (folder, sae), format in zip(
        saes.items(), ["hookline", "sparsify", "saelens"], strict=True
    ):
        sae.save(hub / folder, format)
    assert_same(SparseAutoencoder.load("owner/saes/layers.1/"), saes["layers.1"])
    assert [entry.name for entry in Path("cache").iterdir()] == ["layers.1"]
    assert_same(
        SparseAutoencoder.load("owner/saes@v2/deep/layers[2]/cfg.json"), saes["deep/layers[2]"]
    )
    assert_same(SparseAutoencoder.load("owner/saes"), saes[""])
    with pytest.raises(InputError, match=r"Choose from: .*owner/saes/layers\.1"):
        SparseAutoencoder.load("owner/saes/layers.9")
    with pytest.raises(InputError, match=r"not a folder here.*\(404 Client Error\)"):
        SparseAutoencoder.load("owner/typo")


def test_a_mistyped_path_is_not_sent_to_the_hub(hub):
    make().save("runs/first")
    for source in ["runs/frist", "./runs/frist", Path("runs/frist").absolute()]:
        with pytest.raises(InputError, match=r"no file or folder.*Did you mean .*first"):
            SparseAutoencoder.load(source)
    for source in ["nothing", Path("owner/saes"), "owner/saes/../x"]:
        with pytest.raises(InputError, match="no file or folder"):
            SparseAutoencoder.load(source)
    with pytest.raises(InputError, match="Choose from: runs/first"):
        SparseAutoencoder.load("runs")
    hub.mkdir()
    with pytest.raises(InputError, match="holds no SAE"):
        SparseAutoencoder.load(hub)
    (hub / "training.json").touch()
    with pytest.raises(InputError, match="to finish it"):
        SparseAutoencoder.load(hub)
    with pytest.raises(InputError, match="not an SAE's file"):
        SparseAutoencoder.load(hub / "training.json")


def test_saving_clears_a_killed_save_and_spares_a_running_one(tmp_path):
    beyond_any_pid = 2**30
    killed, running = (
        tmp_path / f"draft-{socket.gethostname()}-{pid}.hookline-tmp"
        for pid in (beyond_any_pid, os.getppid())
    )
    killed.mkdir()
    running.mkdir()
    SparseAutoencoder.load(SAMPLE).save(tmp_path)
    assert list(tmp_path.glob("draft-*")) == [running]
