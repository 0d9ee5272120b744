"""Fixtures shared by all test packages."""

import os
import time

import pytest
from hypothesis import settings

from benchmarks import postgres
from standoff_models.errors import ModelError
from standoff_models.packs.registry import ModelRegistry
from standoff_models.packs.roles import Role
from standoff_models.pipeline import Pipeline
from standoff_models.runtime.sessions import Runtime
from tests.support import (
    ADMIN_KEY,
    ENROLLED,
    MODELS_DIRECTORY,
    REPOSITORY_ROOT,
    load_photo,
    run_server,
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """Isolate tests from the user's admin key, config directories and STANDOFF_* variables."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("STANDOFF_")]:
            patch.delenv(name)
        patch.setenv("STANDOFF_MODELS", str(MODELS_DIRECTORY))
        for kind in ("CONFIG", "DATA", "STATE"):
            patch.setenv(f"XDG_{kind}_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session")
def shared_data():
    """Return a function that resolves a dataset name to its directory under ../shared/data.

    A missing dataset skips the test, or fails it if REQUIRE_SHARED_DATA is set, as it is in CI.
    """

    def get_dataset_directory(name):
        directory = REPOSITORY_ROOT.parent / "shared" / "data" / name
        if not directory.is_dir():
            message = f"dataset {name!r} not found at {directory}"
            if os.environ.get("REQUIRE_SHARED_DATA"):
                pytest.fail(f"{message}, and REQUIRE_SHARED_DATA is set")
            pytest.skip(message)
        return directory

    return get_dataset_directory


@pytest.fixture(scope="session")
def pipeline():
    return Pipeline(ModelRegistry((), MODELS_DIRECTORY), Runtime.from_device("cpu"))


@pytest.fixture(scope="session")
def body_backbone(pipeline):
    """Return the path of the body encoder's weights, or skip the test if they are unavailable."""
    try:
        return pipeline.registry.resolve_weights(pipeline.registry.entries[Role.BODY_ENCODER])
    except ModelError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def server(pipeline, tmp_path_factory):
    """Run a session-wide server with a gallery `staff`, which tests must not modify."""
    pipeline.warm_up()
    with run_server(pipeline, tmp_path_factory.mktemp("data")) as running_server:
        running_server.client.create_gallery("staff")
        for subject_id in ENROLLED:
            running_server.client.enroll(
                "staff", subject_id, load_photo(subject_id), metadata={"badge": subject_id.upper()}
            )
        yield running_server


@pytest.fixture(scope="session")
def client(server):
    return server.client


@pytest.fixture
def gallery(client, request):
    """Create an empty gallery on the session-wide server and yield its name."""
    name = request.node.nodeid[-200:]
    client.create_gallery(name)
    yield name
    client.delete_gallery(name)


@pytest.fixture
def run_cli(server, monkeypatch, capsys, tmp_path):
    """Return a function that runs the CLI against `server` and returns (status, stdout, stderr)."""
    from standoff.cli.main import main

    monkeypatch.setenv("STANDOFF_SERVER", server.address)
    monkeypatch.setenv("STANDOFF_API_KEY", ADMIN_KEY)
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: (
        main([str(argument) for argument in arguments]),
        *capsys.readouterr(),
    )


@pytest.fixture(scope="session")
def postgres_cluster():
    if not postgres.find_bin_directory() and not os.environ.get("REQUIRE_POSTGRES"):
        pytest.skip("PostgreSQL is not installed")
    with postgres.start_cluster(fsync=False) as cluster:
        yield cluster


@pytest.fixture(params=["sqlite", "postgresql"])
def create_database(request):
    """Return a factory for the settings of an empty database, parametrized by backend."""
    if request.param == "sqlite":
        return dict
    return lambda: {"database_url": request.getfixturevalue("postgres_cluster").create_database()}


@pytest.fixture
def empty_server(pipeline, tmp_path, create_database):
    """Run a dedicated server with an empty gallery `g`."""
    with run_server(pipeline, tmp_path / "data", **create_database()) as server:
        server.client.create_gallery("g")
        yield server


@pytest.fixture
def advance_clock(monkeypatch):
    """Return a function that shifts `time.time` by `seconds`, for in-process servers too."""

    def advance_time(seconds):
        previous_time = time.time
        monkeypatch.setattr(time, "time", lambda: previous_time() + seconds)

    return advance_time
