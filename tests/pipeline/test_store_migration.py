"""The project's MLflow database survives an MLflow upgrade. No other database is modified."""

import shutil
import sqlite3
from contextlib import chdir, closing
from pathlib import Path

import pytest
from alembic import command
from mlflow.store.db import utils as mlflow_database

from fewsight.errors import FewsightError
from fewsight.tracking.client import connect_to_store, get_or_create_experiment
from fewsight.tracking.runs import log_run

pytestmark = pytest.mark.slow

LATEST_REVISION = mlflow_database._get_latest_schema_revision()


def read_revision(database_path):
    with closing(sqlite3.connect(database_path)) as connection:
        return connection.execute("SELECT version_num FROM alembic_version").fetchone()[0]


def dump_database(database_path):
    with closing(sqlite3.connect(database_path)) as connection:
        return list(connection.iterdump())


@pytest.fixture(scope="module")
def old_database(tmp_path_factory):
    """A database with one run, two schema revisions behind the installed MLflow."""
    with chdir(tmp_path_factory.mktemp("old-store")):
        with connect_to_store() as client:
            log_run(
                client,
                get_or_create_experiment(client, "eyes"),
                "trial",
                {},
                metric_series={"loss": [0.25]},
            )
        database_path = Path("mlflow.db").resolve()
    command.downgrade(mlflow_database._get_alembic_config(f"sqlite:///{database_path}"), "-2")
    assert read_revision(database_path) != LATEST_REVISION
    return database_path


@pytest.fixture
def database_path(old_database, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copy(old_database, tmp_path))


def test_old_schema_is_backed_up_and_migrated_once(database_path, capsys):
    Path("mlflow.db.backup-1").write_text("an earlier backup")
    with closing(sqlite3.connect(database_path)) as open_connection:
        open_connection.execute("SELECT * FROM runs").fetchall()
        for _ in range(2):
            with connect_to_store() as client:
                (run,) = client.search_runs([get_or_create_experiment(client, "eyes")])
        revisions = open_connection.execute("SELECT version_num FROM alembic_version").fetchall()
    assert revisions == [(LATEST_REVISION,)]
    assert run.data.metrics == {"loss": 0.25}
    assert capsys.readouterr().err.count("mlflow.db.backup-2") == 1
    assert Path("mlflow.db.backup-1").read_text() == "an earlier backup"
    assert not Path("mlflow.db.backup-3").exists()


def test_backup_has_old_schema_and_all_rows(old_database, database_path, monkeypatch):
    monkeypatch.setattr("fewsight.tracking.client.relocate_artifact_paths", lambda: None)
    with connect_to_store():
        pass
    assert dump_database("mlflow.db.backup-1") == dump_database(old_database)


def test_failed_migration_leaves_database_unchanged(database_path):
    with closing(sqlite3.connect(database_path)) as connection, connection:
        # Migrations from this revision on add columns and tables that the file already has.
        connection.execute("UPDATE alembic_version SET version_num = '451aebb31d03'")
    with pytest.raises(FewsightError, match="the file is unchanged"), connect_to_store():
        pass
    assert read_revision(database_path) == "451aebb31d03"


def test_later_schema_stops_with_remedy(database_path):
    with closing(sqlite3.connect(database_path)) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = 'ffffffffffff'")
    with (
        pytest.raises(FewsightError, match=r"ffffffffffff, from a later.*Upgrade"),
        connect_to_store(),
    ):
        pass


def test_external_database_is_not_migrated(database_path, monkeypatch):
    shared_path = database_path.rename(database_path.with_name("shared.db"))
    original_content = shared_path.read_bytes()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{shared_path}")
    with (
        pytest.raises(FewsightError, match=r"MLFLOW_TRACKING_URI.*mlflow db upgrade"),
        connect_to_store(),
    ):
        pass
    assert shared_path.read_bytes() == original_content
