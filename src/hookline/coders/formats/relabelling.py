"""Saving a coder to a folder that already holds it, such as its training run's."""

from pathlib import Path

import torch

from hookline.coders.coder import Coder
from hookline.coders.formats import label_files, native, sets
from hookline.coders.formats.files import WEIGHTS, Seal, mapped_tensors
from hookline.coders.labels import Labels
from hookline.errors import DamagedFileError, InputError


def relabel(layers: list[Coder], folder: Path, *, is_set: bool, overwrite: bool) -> bool:
    """If `folder` holds these very weights, write only the labels, and return True.

    Writing the weights again could change their bytes, which a set's list has sealed.
    """
    places = [sets.layer_folder(folder, n) for n in range(len(layers))] if is_set else [folder]
    try:
        if is_set and sets.sealed_layers(folder) != len(layers):
            return False
        seals = [_seal_if_same(layer, place) for layer, place in zip(layers, places, strict=True)]
    except (DamagedFileError, InputError):
        return False
    if None in seals:
        return False
    changed = []
    for layer, place, seal in zip(layers, places, seals, strict=True):
        assert seal is not None
        saved = Labels(layer.labels.total)
        try:
            label_files.read_into(saved, place, seal)
        except DamagedFileError:
            if not overwrite:
                raise
        else:
            if saved == layer.labels:
                continue
        lost = [latent for latent, text in saved.items() if layer.labels.get(latent) != text]
        if lost and not overwrite:
            raise InputError(
                f"{place} has {len(lost):,} label(s) that this would change or remove, such as "
                f"{saved[lost[0]]!r:.60} of latent {lost[0]}, so nothing was written. Replace "
                "them with overwrite=True (--overwrite)."
            )
        changed.append((layer.labels, place, seal))
    for one in changed:
        label_files.write(*one)
    return True


def _seal_if_same(coder: Coder, folder: Path) -> Seal | None:
    manifest, own = native.manifest_in(folder), coder.state_dict()
    if (manifest.config, manifest.provenance) != (coder.config, coder.provenance):
        return None
    with mapped_tensors(folder / WEIGHTS, "", manifest.weights) as saved:
        is_same = saved.keys() == own.keys() and all(
            one.dtype == own[name].dtype and torch.equal(one, own[name].cpu())
            for name, one in saved.items()
        )
    return manifest.weights if is_same else None
