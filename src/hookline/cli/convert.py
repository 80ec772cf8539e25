"""`hookline convert`: an SAE in another format, or a store in another dtype."""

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
            metavar="SOURCE", help="An SAE (folder, file or hub name), a store or a .pt folder."
        ),
    ],
    out: Annotated[Path, typer.Option(help="A new or empty folder for the result.")],
    format: Annotated[
        str | None, typer.Option(help="For an SAE: hookline (the default), saelens or sparsify.")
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
    overwrite: Annotated[
        bool,
        typer.Option("--overwrite", help="Replace the store, or the SAE of that format, in --out."),
    ] = False,
    as_json: Json = False,
) -> None:
    """Write an SAE in another format, or a store in another dtype."""
    from hookline.store.chunks import is_chunk_folder
    from hookline.store.manifest import MANIFEST

    if not is_first_rank():
        return
    if not ((Path(source) / MANIFEST).exists() or is_chunk_folder(Path(source))):
        _convert_sae(source, out, format or "hookline", dtype, normalise, overwrite, as_json)
    elif normalise or format not in (None, "hookline"):
        raise InputError(
            f"{source} is a store, and --{'normalise' if normalise else 'format'} is for SAEs. "
            "Leave it out, and give a new folder and a --dtype."
        )
    else:
        _convert_store(source, out, dtype, overwrite, as_json)


def _convert_sae(
    source: str,
    out: Path,
    format: str,
    dtype: str | None,
    normalise: str | None,
    overwrite: bool,
    as_json: bool,
) -> None:
    import torch

    from hookline.coders import formats
    from hookline.store.codecs import dtype_name

    sae = formats.load(source, normalise)
    if dtype is not None:
        if (name := dtype_name(dtype)) not in ("float16", "bfloat16", "float32"):
            raise InputError(f"An SAE cannot be {dtype}. Choose from: fp16, bf16, fp32.")
        sae = sae.to(getattr(torch, name))
    formats.save(sae, out, format, overwrite=overwrite)
    config = sae.config
    result: dict[str, Any] = {
        "kind": "sae",
        "path": str(out),
        "format": format,
        "architecture": config.architecture,
        "width": config.n_input_features,
        "latents": config.n_learned_features,
        "dtype": dtype_name(sae.tied_bias.dtype),
        **sae.provenance.model_dump(include={"model", "site"}),
    }
    if as_json:
        print_json(result)
    else:
        print_text(
            f"Wrote a {config.architecture} SAE ({result['width']:,} inputs, "
            f"{result['latents']:,} latents, {result['dtype']}) to {out} in the {format} format."
        )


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
