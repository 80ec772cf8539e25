from tests.parallel.fixtures import comm, folder  # noqa: F401
