"""`hookline convert`: a coder in another format, or a store in another dtype."""

from pathlib import Path
from typing import Annotated, Any

import typer

from hookline._console import format_bytes, is_first_rank
from hookline.cli._shared import Json, print_json, print_table, print_text
from hookline.errors import InputError


def convert(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="An SAE, another coder or a set of transcoders (folder, file or hub name), "
            "a store or a .pt folder.",
        ),
    ],
    out: Annotated[Path, typer.Option(help="A new or empty folder for the result.")],
    format: Annotated[
        str | None,
        typer.Option(
            help="For a coder: hookline (the default), saelens, sparsify or circuit-tracer."
        ),
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(help="fp16, bf16, fp32 or, for a store, int8. [default: unchanged]"),
    ] = None,
    normalise: Annotated[
        str | None,
        typer.Option(
            help="For an SAE, how each row was normalised in training: none, centre, rescale or "
            "standardise. [default: as its files say]"
        ),
    ] = None,
    store: Annotated[
        list[Path] | None,
        typer.Option(
            "--store",
            metavar="STORE",
            help="Make a TopK coder JumpReLU, as circuit-tracer needs, with thresholds that keep "
            "its mean L0 on this store. Repeat it for a crosscoder's stores.",
        ),
    ] = None,
    overwrite: Annotated[
        bool,
        typer.Option("--overwrite", help="Replace the store, or a coder of that format, in --out."),
    ] = False,
    as_json: Json = False,
) -> None:
    """Write an SAE or other coder in another format, or a store in another dtype."""
    from hookline._files import as_path
    from hookline.store.chunks import is_chunk_folder
    from hookline.store.manifest import MANIFEST

    if not is_first_rank():
        return
    if not ((as_path(source) / MANIFEST).exists() or is_chunk_folder(as_path(source))):
        result = _convert_coder(
            source, out, format or "hookline", dtype, normalise, store, overwrite
        )
        print_json(result) if as_json else print_text(_summary(result))
        return
    given = {"normalise": normalise, "store": store, "format": format not in (None, "hookline")}
    if option := next(filter(given.get, given), None):
        raise InputError(
            f"{source} is a store, and --{option} is for SAEs and other coders. Leave it out, and "
            "give a new folder and a --dtype."
        )
    _convert_store(source, out, dtype, overwrite, as_json)


def _convert_coder(
    source: str,
    out: Path,
    format: str,
    dtype: str | None,
    normalise: str | None,
    stores: list[Path] | None,
    overwrite: bool,
) -> dict[str, Any]:
    import torch

    from hookline.coders import Transcoders, formats, load_coder, to_jumprelu
    from hookline.coders.kinds import blocks_of
    from hookline.store.codecs import dtype_name

    if dtype is not None and dtype_name(dtype) not in ("float16", "bfloat16", "float32"):
        raise InputError(f"A coder cannot be {dtype}. Choose from: fp16, bf16, fp32.")
    coder, measured = load_coder(source, normalise=normalise), {}
    if stores:
        if len(stores) > 1 and blocks_of(coder)[0].config.kind != "crosscoder":
            raise InputError("Only a crosscoder takes several stores. Give --store once.")
        rows = stores if len(stores) > 1 else stores[0]
        before, coder = coder, to_jumprelu(coder, rows)
    if dtype is not None:
        coder = coder.to(getattr(torch, dtype_name(dtype)))
    if stores:
        measured = {"before": _measure(before, rows), "after": _measure(coder, rows)}
    layers, is_set = blocks_of(coder), isinstance(coder, Transcoders)
    formats.save(layers if is_set else layers[0], out, format, overwrite=overwrite)
    first = layers[0]
    result = {
        "kind": "transcoders" if is_set else first.config.kind.lower(),
        "path": str(out),
        "format": format,
        "architecture": first.config.architecture,
        "width": first.config.n_input_features,
        "latents": sum(layer.config.n_learned_features for layer in layers),
        "dtype": dtype_name(first.tied_bias.dtype),
        "model": first.provenance.model,
        "site": None if is_set else first.provenance.site,
    }
    if is_set:
        result |= {"layers": len(layers), "cross_layer": first.config.cross_layer}
    elif first.config.kind == "transcoder":
        result["writes"] = first.writes[0]
    return result | measured


def _measure(coder: Any, rows: Any) -> dict[str, float | None]:
    from hookline.analysis import evaluate

    found = evaluate(coder, rows, loss_tokens=0)
    return {"fvu": found.fvu, "fvu_typical": found.fvu_typical, "l0": found.l0}


def _summary(result: dict[str, Any]) -> str:
    what = f"{result['architecture']} {result['kind'].replace('sae', 'SAE')}"
    if "layers" in result:
        what = f"{'cross-layer ' * result['cross_layer']}set of {result['layers']} {what}"
    text = (
        f"Wrote a {what} ({result['width']:,} inputs, {result['latents']:,} latents, "
        f"{result['dtype']}) to {result['path']} in the {result['format']} format."
    )
    if "before" in result:
        before, after = result["before"], result["after"]
        text += (
            f"\nWith thresholds in place of TopK, the FVU went from {before['fvu']:.4g} to "
            f"{after['fvu']:.4g}, and the mean L0 from {before['l0']:.1f} to {after['l0']:.1f}."
        )
    return text


def _convert_store(
    source: str, out: Path, dtype: str | None, overwrite: bool, as_json: bool
) -> None:
    from hookline.store import convert_store, describe

    before = describe(source)
    after = describe(convert_store(source, out, dtype, overwrite=overwrite))
    sites = {
        site: {
            "dtype": after["columns"][site]["dtype"],
            "added_fvu": after["health"].get(site, {}).get("added_fvu", 0.0),
        }
        for site in after["sites"]
    }
    if as_json:
        sizes = {"rows": after["rows"], "bytes": after["bytes"], "source_bytes": before["bytes"]}
        print_json({"kind": "store", "path": str(out), **sizes, "sites": sites})
        return
    print_text(
        f"Wrote {after['rows']:,} rows to {out}: {format_bytes(after['bytes'])}, "
        f"from {format_bytes(before['bytes'])}."
    )
    print_table(
        [
            (site, before["columns"][site]["dtype"], found["dtype"], f"{found['added_fvu']:.2g}")
            for site, found in sites.items()
        ],
        ["Site", "From", "To", "Added FVU"],
    )
