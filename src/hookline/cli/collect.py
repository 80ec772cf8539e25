"""`hookline collect`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import hookline as hl
from hookline._console import format_bytes
from hookline.cli._shared import (
    BatchTokens,
    Context,
    Data,
    Device,
    DeviceMap,
    Dtype,
    Encoding,
    Json,
    Mix,
    Model,
    ModelDtype,
    Overwrite,
    Pack,
    Roles,
    TextColumn,
    TokenDtype,
    Tower,
    TrustRemoteCode,
    print_json,
    print_text,
    split_roles,
    split_weights,
)
from hookline.cli.info import left_out
from hookline.defaults import MODEL


def collect(
    out: Annotated[Path, typer.Option(help="The store's folder. An unfinished one is resumed.")],
    model: Model = MODEL,
    data: Data = None,
    site: Annotated[
        list[str] | None,
        typer.Option(help="A module's path or a glob; give several. [default: a middle block]"),
    ] = None,
    tokens: Annotated[
        int | None, typer.Option(min=1, help="Tokens or patches; for a CNN, images. [default: all]")
    ] = None,
    dtype: Dtype = "fp16",
    pool: Annotated[
        str | None, typer.Option(help="One row per document or image: mean, first, last or model.")
    ] = None,
    text_column: TextColumn = None,
    label_column: Annotated[
        str | None, typer.Option(help="The data's column of labels, stored as `target`.")
    ] = None,
    max_norm: Annotated[
        float | None, typer.Option(help="Leave out, and count, rows with a larger norm.")
    ] = None,
    keep_first: Annotated[
        bool, typer.Option("--keep-first", help="Keep each sequence's first position.")
    ] = False,
    keep_special: Annotated[
        bool, typer.Option("--keep-special", help="Keep special tokens.")
    ] = False,
    context: Context = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="Sequences or images per forward pass.")
    ] = None,
    batch_tokens: BatchTokens = None,
    revision: Annotated[str | None, typer.Option(help="The model's branch or commit.")] = None,
    device: Device = None,
    as_json: Json = False,
    model_dtype: ModelDtype = None,
    add_generation_prompt: Annotated[
        bool,
        typer.Option("--add-generation-prompt", help="End chats where the reply would start."),
    ] = False,
    roles: Roles = None,
    pack: Pack = False,
    mix: Mix = None,
    encoding: Encoding = None,
    token_dtype: TokenDtype = None,
    tower: Tower = None,
    trust_remote_code: TrustRemoteCode = False,
    device_map: DeviceMap = None,
    overwrite: Overwrite = False,
    mlps: Annotated[
        bool, typer.Option("--mlps", help="Every MLP's input and output, for transcoders.")
    ] = False,
) -> None:
    """Write a model's activations to a store, or resume or repair one."""
    loading: dict[str, Any] = {
        "revision": revision,
        "device": device,
        "tower": tower,
        "trust_remote_code": trust_remote_code,
        "device_map": device_map,
    }
    given: Any = model
    if mlps:
        given, loading = hl.load_model(model, dtype=model_dtype, **loading), {}
        site = [*(site or ()), *given.mlp_sites()]
    path = hl.collect_from(
        given,
        data,
        out=out,
        sites=site,
        tokens=tokens,
        dtype=dtype,
        pool=pool,
        max_norm=max_norm,
        keep_first=keep_first,
        keep_special=keep_special,
        context=context,
        batch_size=batch_size,
        batch_tokens=batch_tokens,
        text_column=text_column,
        label_column=label_column,
        model_dtype=model_dtype,
        add_generation_prompt=add_generation_prompt,
        roles=split_roles(roles),
        pack=pack,
        mix=split_weights(mix),
        encoding=encoding,
        token_dtype=token_dtype,
        overwrite=overwrite,
        **loading,
    )
    facts = hl.describe(path)
    if as_json:
        print_json(facts)
        return
    print_text(
        f"{path}: {facts['rows']:,} rows of {', '.join(facts['sites'])} from "
        f"{facts['documents']:,} document(s), {format_bytes(facts['bytes'])}."
    )
    print_text(f"Left out: {left_out(facts)}.")
