from tests.pretrained import bert, dinov2, gpt2  # noqa: F401
