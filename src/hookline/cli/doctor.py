"""`hookline doctor`."""

from typing import TYPE_CHECKING, Annotated

import typer

import hookline as hl
from hookline._console import format_bytes
from hookline.cli._shared import Json, print_json, print_table, print_text
from hookline.errors import StateError

if TYPE_CHECKING:
    from hookline.diagnosis import DeviceDiagnosis


def doctor(
    device: Annotated[str | None, typer.Option(help="cpu, cuda, cuda:1... [default: all]")] = None,
    as_json: Json = False,
) -> None:
    """List this machine's devices and versions, and check and time the kernels on each."""
    found = hl.doctor(device)
    if as_json:
        print_json(found.as_dict())
    else:
        print_table((name, version or "none") for name, version in found.versions.items())
        for one in found.devices:
            _print_device(one)
    faults = [
        f"On {one.device}, the {fault.name} back end {fault.problem}."
        for one in found.devices
        for fault in one.faults
    ]
    if faults:
        raise StateError(
            f"{' '.join(faults)} Train with another (--kernels), and report this with the output "
            "of `hookline doctor --json`."
        )


def _print_device(found: "DeviceDiagnosis") -> None:
    print_text(f"\n{found.device}: {found.description}, {format_bytes(found.memory)}")
    if (sizes := found.timed_sizes) is None:
        print_text(f"{found.reason}.")
        return
    rows = (
        (
            check.name,
            "" if check.milliseconds is None else f"{check.milliseconds:.2f} ms",
            check.problem or "agrees with the plain version",
        )
        for check in found.checks
    )
    print_table(rows, header=("Back end", "Step", "Result"))
    print_text(
        f"A step has {sizes.rows:,} rows of width {sizes.width:,}, {sizes.latents:,} latents "
        f"and k {sizes.k}.\nauto takes {found.auto}: {found.reason}."
    )
