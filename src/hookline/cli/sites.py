"""`hookline sites`: the places in a model that can be hooked."""

from typing import Annotated

import typer

from hookline.cli._shared import Device, Json, print_json, print_table, print_text


def sites(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub name or a folder.")],
    revision: Annotated[str | None, typer.Option(help="A hub branch, tag or commit.")] = None,
    tower: Annotated[
        str | None, typer.Option(help="text or vision, for a model such as CLIP.")
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the code in the model's repository.")
    ] = False,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """List a model's sites, with the shapes of their outputs for a small input."""
    from hookline.models import inputs, load_model

    loaded = load_model(
        model, device=device, revision=revision, tower=tower, trust_remote_code=trust_remote_code
    )
    found = loaded.sites()
    # With two towers, the sites of both are listed, and the vision tower's default is named.
    both = loaded.kind == "text and images"
    loaded = loaded.tower("vision") if both else loaded
    shape = list(inputs.example(loaded).kwargs[loaded.module.main_input_name].shape)
    if as_json:
        print_json(
            {
                "model": loaded.name,
                "revision": loaded.revision,
                "input_shape": shape,
                "default_site": loaded.default_site(),
                "sites": [
                    {"path": site.path, "kind": site.kind, "shape": site.shape, "calls": site.calls}
                    for site in found
                ],
            }
        )
        return
    print_table(
        ([site.path, site.kind, _output(site.shape, site.calls)] for site in found),
        header=["Site", "Module", "Output"],
    )
    print_text(f"\nFor an input of shape {shape}. The default site is {loaded.default_site()}.")
    if both:
        print_text("That is for images. For the text tower's, add --tower text.")


def _output(shape: tuple[int, ...] | None, calls: int) -> str:
    if calls == 0:
        return "never runs"
    shown = "no tensor" if shape is None else str(list(shape))
    return shown if calls == 1 else f"{shown}, {calls} calls: add @0 to @{calls - 1}"
