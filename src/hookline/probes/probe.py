"""`Probe`: a fitted linear map from raw activations to scores, and its files."""

import math
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
import pydantic
import torch
from torch import Tensor, nn

from hookline._console import first_few
from hookline._display import one_line
from hookline._files import PathLike, as_path
from hookline._sealed import read_sealed, write_sealed
from hookline.coders import Coder, Crosscoder, Provenance, Transcoder
from hookline.coders.config import AnyConfig
from hookline.coders.formats import files, label_files
from hookline.coders.formats.weights import assemble
from hookline.coders.kinds import of_its_kind
from hookline.coders.labels import labelled
from hookline.errors import DamagedFileError, InputError

Label = str | int
CONFIG = "probe.json"
_VERSION = 2
_REMEDY = "Restore the probe from a copy, or train it again."
_LATENTS_AT_ONCE = 1 << 24


class ProbeRecord(pydantic.BaseModel, frozen=True, extra="forbid"):
    """What a probe reads and predicts, how it was fitted, and its figures on the test rows."""

    site: str
    model: str | None
    shape: tuple[pydantic.PositiveInt, ...]
    target: str | None
    labels: list[Label] | None
    outputs: pydantic.PositiveInt
    latents: list[pydantic.NonNegativeInt] | None
    method: str
    penalty: float | None
    balanced: bool
    seed: int
    rows: dict[str, int]
    accuracy: float | None = None
    balanced_accuracy: float | None = None
    r2: float | None = None
    control: float
    baseline: float


class _Manifest(pydantic.BaseModel, frozen=True, extra="forbid"):
    format: Literal["hookline-probe"] = "hookline-probe"
    version: Literal[1, 2]
    """2 if the coder is not an SAE, so that older releases still open all the others."""
    probe: ProbeRecord
    sae: tuple[AnyConfig, Provenance] | None
    weights: files.Seal


def encode_chosen(sae: Coder, latents: list[int], x: Tensor) -> Tensor:
    """`sae.encode(x)[..., latents]`, a few rows at a time so as never to hold rows by latents."""
    tiles = x.reshape(-1, x.shape[-1]).split(
        max(1, _LATENTS_AT_ONCE // sae.config.n_learned_features)
    )
    chosen = torch.cat([sae.encode(tile)[:, latents] for tile in tiles])
    return chosen.view(*x.shape[:-1], len(latents))


class Probe(nn.Module):
    """`scores = (features - centre) @ weight.T + bias`: one per label, or a continuous value.

    The features are a flattened row of raw activations, or the chosen `latents` of the coder `sae`.
    `accuracy` and `balanced_accuracy` (classes) or `r2` (continuous) are on the test rows.
    `control` is the accuracy or R² with shuffled labels, and `baseline` that of always answering
    with the training rows' commonest label or mean. `unlabelled` counts the rows that were left out
    because their label is -100.
    """

    centre: Tensor

    def __init__(
        self,
        record: ProbeRecord,
        weight: Tensor,
        bias: Tensor,
        centre: Tensor,
        sae: Coder | None = None,
    ) -> None:
        super().__init__()
        self._record = record
        self.site, self.method, self.penalty = record.site, record.method, record.penalty
        self.labels, self.latents = record.labels, record.latents
        self.accuracy, self.balanced_accuracy = record.accuracy, record.balanced_accuracy
        self.r2, self.control, self.baseline = record.r2, record.control, record.baseline
        self.unlabelled = record.rows.get("unlabelled", 0)
        self.weight, self.bias, self.sae = nn.Parameter(weight), nn.Parameter(bias), sae
        self.register_buffer("centre", centre)
        if sae is not None:
            sae.requires_grad_(False)  # Else autograd would keep every latent of every row.
        self.eval()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.sae is not None:
            self.sae.eval()  # In training, BatchTopK's latents would depend on the other rows.
        return self

    def forward(self, x: Tensor | np.ndarray | Sequence[Any]) -> Tensor:
        """Scores (..., outputs) of activations (..., *row shape).

        Of a tuple or list, which is how `Prober` hands over a block's output, the first element.
        A probe on a crosscoder takes its sites side by side, or as a list with a tensor for each.
        """
        if isinstance(self.sae, Crosscoder):
            x = self.sae._checked(x, self.sae.config.n_input_features, "activations")
        rows = x if isinstance(x, Tensor | np.ndarray) else x[0]
        if not isinstance(rows, Tensor):
            rows = torch.tensor(x, device=self.centre.device)
        shape = self._record.shape
        leading = rows.shape[: rows.ndim - len(shape)]
        if rows.shape != (*leading, *shape):
            raise InputError(
                f"This probe takes activations of shape (..., {', '.join(map(str, shape))}), but "
                f"got {tuple(rows.shape)}. Use it on the site it was trained on, {self.site!r}."
            )
        features = rows.reshape(*leading, math.prod(shape)).to(self.centre.device)
        if self.sae is not None and self.latents is not None:
            features = encode_chosen(self.sae, self.latents, features)
        centred = features.to(self.centre.dtype) - self.centre
        return nn.functional.linear(centred, self.weight, self.bias).to(rows.device)

    @torch.no_grad()
    def predict(self, x: Tensor | np.ndarray | Sequence[Any]) -> Any:
        """The best label of each row, in nested lists; for a continuous target, a tensor."""
        scores = self(x)
        if self.labels is None:
            return scores.squeeze(-1)
        return _named(scores.argmax(-1).tolist(), self.labels)

    @torch.no_grad()
    def direction(self, label: Label | None = None) -> Tensor:
        """The unit vector, shaped like a row, that favours `label` over the other labels.

        With two labels the default is the second. For a continuous target, `label` numbers the
        output. A probe on latents gives the weighted sum of their decoder directions. A
        transcoder's lie in another site than the probe's, so its encoder's directions are summed.
        """
        choices: Sequence[Label] = self.labels or range(len(self.weight))
        if label is None and len(choices) <= (2 if self.labels else 1):
            label = choices[-1]
        # The command line gives the label 3 as "3".
        names = [str(choice) for choice in choices]
        if label not in choices and label not in names:
            asked = "has several directions" if label is None else f"has no label {label!r}"
            raise InputError(f"This probe {asked}. Choose from: {first_few(choices, 20)}.")
        vector = self.weight[choices.index(label) if label in choices else names.index(str(label))]
        if self.labels:
            vector = vector - self.weight.mean(0)
        if self.sae is not None:
            is_transcoder = isinstance(self.sae, Transcoder)
            directions = self.sae.encoder.weight if is_transcoder else self.sae.directions
            vector = vector @ directions[self.latents].to(vector.dtype)
        return nn.functional.normalize(vector, dim=0, eps=1e-30).reshape(self._record.shape)

    @property
    def latent_labels(self) -> dict[int, str]:
        """The coder's labels of those of `latents` that have one, best first."""
        known = {} if self.sae is None else self.sae.labels
        return {latent: known[latent] for latent in self.latents or () if latent in known}

    def as_dict(self) -> dict[str, Any]:
        """What `hookline probe --json` prints for this probe."""
        named = {str(latent): text for latent, text in self.latent_labels.items()}
        return self._record.model_dump(mode="json") | ({"latent_labels": named} if named else {})

    def listed_latents(self, most: int) -> str:
        """The best `most` of `latents`, with their labels."""
        known = self.latent_labels
        return first_few((labelled(one, known.get(one)) for one in self.latents or ()), most, str)

    def __repr__(self) -> str:
        return one_line(
            "Probe",
            self.extra_repr(),
            self.labels and f"labels=[{first_few(self.labels, 5)}]",
            self.latents and f"latents=[{self.listed_latents(5)}]",
            unlabelled=self.unlabelled or None,
        )

    def extra_repr(self) -> str:
        shown = {"site", "method", "accuracy", "r2", "control", "baseline"}
        fields = self._record.model_dump(include=shown, exclude_none=True)
        return ", ".join(
            f"{name}={value:.3f}" if isinstance(value, float) else f"{name}={value!r}"
            for name, value in fields.items()
        )

    def save(self, folder: PathLike, *, overwrite: bool = False) -> None:
        """Write the probe, with its coder if it has one. Only `overwrite` replaces another."""
        path = as_path(folder)
        sae = None if self.sae is None else (self.sae.config, self.sae.provenance)
        version = 1 if sae is None or sae[0].kind == "SAE" else 2
        fields = {"version": version, "probe": self._record, "sae": sae}
        names = files.WEIGHTS, label_files.NAME
        with files.saving(path, CONFIG, names, "the probe", overwrite=overwrite) as draft:
            seal = files.write_tensors(draft / files.WEIGHTS, self.state_dict())
            if self.sae is not None:
                label_files.write(self.sae.labels, draft, seal)
            write_sealed(draft / CONFIG, _Manifest.model_validate({**fields, "weights": seal}))

    @classmethod
    def load(cls, folder: PathLike) -> "Probe":
        root = as_path(folder)
        path = root / files.WEIGHTS
        # A folder with weights and no JSON file is a probe that lost its config, and is reported as
        # damaged below. Weights beside some other JSON file belong to something else.
        if not (root / CONFIG).exists() and (not path.exists() or any(root.glob("*.json"))):
            inside = ", ".join(sorted(str(file.parent) for file in root.glob(f"*/{CONFIG}"))[:5])
            raise InputError(
                f"{root} is not a probe: it has no {CONFIG}. "
                + (f"Choose from: {inside}." if inside else "Give a folder that a probe saved.")
            )
        manifest = read_sealed(root / CONFIG, _Manifest, version=_VERSION, remedy=_REMEDY)
        record, tensors = manifest.probe, files.read_tensors(path, _REMEDY, manifest.weights)
        sae = None
        if manifest.sae is not None:
            names = [name for name in tensors if name.startswith("sae.")]
            weights = {name.removeprefix("sae."): tensors.pop(name) for name in names}
            sae = of_its_kind(assemble(manifest.sae[0], weights, path, manifest.sae[1]))
            label_files.read_into(sae.labels, root, manifest.weights)
        if not _consistent(record, sae):
            raise DamagedFileError(f"{root / CONFIG} contradicts itself. {_REMEDY}")
        width = math.prod(record.shape) if record.latents is None else len(record.latents)
        shapes = {"weight": (record.outputs, width), "bias": (record.outputs,), "centre": (width,)}
        files.check_shapes(tensors, shapes, path, _REMEDY)
        return cls(record, tensors["weight"], tensors["bias"], tensors["centre"], sae)


def _consistent(record: ProbeRecord, sae: Coder | None) -> bool:
    if record.labels is not None and len(record.labels) != record.outputs:
        return False
    if sae is None or not record.latents:
        return sae is None and record.latents is None
    return max(record.latents) < sae.config.n_learned_features


def _named(ids: Any, labels: list[Label]) -> Any:
    return [_named(one, labels) for one in ids] if isinstance(ids, list) else labels[ids]
