"""Parts of a model that run by themselves, and in which each site keeps the path that it had."""

from typing import Any

from torch import nn

# For each tower: its module, its projection, and the whole model's method that runs both.
TOWERS = {
    "text": ("text_model", "text_projection", "get_text_features"),
    "vision": ("vision_model", "visual_projection", "get_image_features"),
}


class Tower(nn.Module):
    """The text or vision half of a model such as CLIP, whose own `forward` needs both inputs."""

    def __init__(self, whole: Any, tower: str) -> None:
        super().__init__()
        self._body, projection, method = TOWERS[tower]
        for name in (self._body, projection):
            if isinstance(part := getattr(whole, name, None), nn.Module):
                self.add_module(name, part)
        self._features = getattr(whole, method)
        self.config = getattr(whole.config, f"{tower}_config")
        self.main_input_name = "input_ids" if tower == "text" else "pixel_values"
        self.name_or_path, self.training = whole.name_or_path, whole.training

    @property
    def base_model(self) -> nn.Module:
        return self.get_submodule(self._body)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._features(*args, **kwargs)


def has_towers(module: nn.Module) -> bool:
    """False for a model that writes about images, whose text side is a language model."""
    return (
        all(
            hasattr(module, body) and hasattr(module, method) for body, _, method in TOWERS.values()
        )
        and not getattr(module, "can_generate", bool)()
    )


def trunk(module: Any) -> Any:
    """The model without its head."""
    return getattr(module, "base_model", module)
