"""`hookline run`."""

from pathlib import Path
from typing import Annotated

import typer

import hookline as hl
from hookline.cli._shared import (
    BatchTokens,
    CheckpointEvery,
    Context,
    CrossLayer,
    Data,
    Device,
    DeviceMap,
    Dtype,
    Encoding,
    EveryMlp,
    Json,
    Mix,
    Model,
    ModelDtype,
    Overwrite,
    Pack,
    Roles,
    Seed,
    Skip,
    TextColumn,
    TokenDtype,
    Tower,
    TrustRemoteCode,
    print_json,
    print_text,
    split_roles,
    split_weights,
    suited_count,
)
from hookline.cli.evaluate import print_evaluation
from hookline.cli.report import print_highlights
from hookline.defaults import MODEL, RUN_TOKENS


def run(
    out: Annotated[Path, typer.Option(help="The folder for the store, the coder and the report.")],
    model: Model = MODEL,
    data: Data = None,
    site: Annotated[
        str | None, typer.Option(help="A module's path. [default: a middle block]")
    ] = None,
    tokens: Annotated[int, typer.Option(min=1, help="How many to collect or stream.")] = RUN_TOKENS,
    text_column: TextColumn = None,
    label_column: Annotated[
        str | None, typer.Option(help="The data's column of labels, to probe the store later.")
    ] = None,
    dtype: Dtype = "fp16",
    model_dtype: ModelDtype = None,
    max_norm: Annotated[
        float | None, typer.Option(help="Leave out rows with a larger norm, such as sinks.")
    ] = None,
    architecture: Annotated[str, typer.Option(help="topk, batchtopk, jumprelu or relu.")] = "topk",
    latents: Annotated[int | None, suited_count("The coder's width, or each layer's.")] = None,
    k: Annotated[int | None, suited_count("Active latents per row.")] = None,
    rows: Annotated[int | None, suited_count("Rows to train on, over all epochs.")] = None,
    kernels: Annotated[str, typer.Option(help="auto, torch, numba or triton.")] = "auto",
    seed: Seed = 0,
    device: Device = None,
    as_json: Json = False,
    context: Context = None,
    roles: Roles = None,
    pack: Pack = False,
    mix: Mix = None,
    encoding: Encoding = None,
    token_dtype: TokenDtype = None,
    tower: Tower = None,
    trust_remote_code: TrustRemoteCode = False,
    device_map: DeviceMap = None,
    overwrite: Overwrite = False,
    transcoders: EveryMlp = False,
    cross_layer: CrossLayer = False,
    skip: Skip = False,
    live: Annotated[
        bool, typer.Option("--live", help="Train as the model runs, and store only held-out rows.")
    ] = False,
    buffer: Annotated[
        int | None, suited_count("With --live: rows that are shuffled together, over all ranks.")
    ] = None,
    held_out: Annotated[
        int | None, suited_count("With --live: rows to store for evaluation and the report.")
    ] = None,
    batch_size: Annotated[
        int | None, suited_count("Rows per training step, over all ranks.")
    ] = None,
    batch_tokens: BatchTokens = None,
    checkpoint_every: CheckpointEvery = None,
) -> None:
    """Collect, train, evaluate and report. Finished stages are skipped."""
    result = hl.run(
        out,
        model,
        data,
        site=site,
        tokens=tokens,
        text_column=text_column,
        label_column=label_column,
        dtype=dtype,
        latents=latents,
        k=k,
        rows=rows,
        seed=seed,
        device=device,
        architecture=architecture,
        kernels=kernels,
        model_dtype=model_dtype,
        max_norm=max_norm,
        context=context,
        roles=split_roles(roles),
        pack=pack,
        mix=split_weights(mix),
        encoding=encoding,
        token_dtype=token_dtype,
        tower=tower,
        trust_remote_code=trust_remote_code,
        device_map=device_map,
        overwrite=overwrite,
        transcoders=transcoders,
        cross_layer=cross_layer,
        skip=skip,
        live=live,
        buffer=buffer,
        held_out=held_out,
        batch_size=batch_size,
        batch_tokens=batch_tokens,
        checkpoint_every=checkpoint_every,
    )
    if as_json:
        paths = {"store": result.store, result.coder.name: result.coder, "report": result.report}
        highlights = [highlight._asdict() for highlight in result.highlights]
        print_json({**result.evaluation.as_dict(), **paths, "highlights": highlights})
        return
    print_evaluation(result.evaluation)
    print_text()
    print_highlights(result.highlights)
    print_text(f"Every latent, with its examples: {result.report}")
