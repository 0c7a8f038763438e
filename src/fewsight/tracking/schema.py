"""The MLflow database's schema: creating it, and migrating it after an MLflow upgrade.

MLflow's migrations are not transactional, and a database in which one was interrupted cannot be
opened again. They therefore run only on a temporary file.
"""

import logging
import sqlite3
import tempfile
from contextlib import closing
from functools import cache
from itertools import count
from pathlib import Path

import mlflow
from alembic.script import ScriptDirectory
from mlflow.store.db import utils as mlflow_database
from mlflow.store.db.db_types import DATABASE_ENGINES
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
from mlflow.utils.uri import get_uri_scheme
from sqlalchemy import Engine, create_engine
from sqlalchemy.event import listen

from fewsight.errors import FewsightError
from fewsight.files import write_atomically
from fewsight.tracking.store import format_sqlite_uri, get_artifact_root

logger = logging.getLogger(__name__)


def prepare_project_database(database_path: Path) -> None:
    """Create the project's database, or back it up and migrate it to the installed MLflow's schema.

    Raises:
        FewsightError: If a later MLflow wrote the database, or the migration fails.
    """
    if not database_path.exists():
        _create_database(database_path)
        return
    revision = _read_revision(create_engine(format_sqlite_uri(database_path)))
    known_revisions = _list_revisions()
    if revision == known_revisions[0]:
        return
    if revision is not None and revision not in known_revisions:
        raise FewsightError(
            f"{database_path} has schema revision {revision}, from a later MLflow than the "
            f"installed {mlflow.__version__}. Upgrade MLflow."
        )
    backup_path = _migrate_database(database_path)
    logger.info(
        "note: %s was migrated to the schema of MLflow %s. Its backup is %s.",
        database_path.name,
        mlflow.__version__,
        backup_path.name,
    )


@cache
def verify_external_schema(tracking_uri: str) -> None:
    """Stop before MLflow opens, and so migrates, a database that other installations may share.

    Raises:
        FewsightError: If `tracking_uri` names a database with another schema revision.
    """
    if get_uri_scheme(tracking_uri) not in DATABASE_ENGINES:  # a server manages its own schema
        return
    revision = _read_revision(mlflow_database.create_sqlalchemy_engine_with_retry(tracking_uri))
    expected_revision = _list_revisions()[0]
    if revision not in (None, expected_revision):
        raise FewsightError(
            f"The database that MLFLOW_TRACKING_URI names has schema revision {revision}, and "
            f"MLflow {mlflow.__version__} needs {expected_revision}. Install the MLflow version "
            "that wrote it, or back it up and run `mlflow db upgrade` on it."
        )


@cache
def _list_revisions() -> list[str]:
    """Return the installed MLflow's schema revisions, latest first."""
    scripts = ScriptDirectory.from_config(mlflow_database._get_alembic_config(""))
    return [script.revision for script in scripts.walk_revisions()]


def _read_revision(engine: Engine) -> str | None:
    try:
        return mlflow_database._get_schema_version(engine)
    finally:
        engine.dispose()


def _run_migrations(temporary_path: Path) -> None:
    engine = create_engine(format_sqlite_uri(temporary_path))
    listen(engine, "connect", lambda raw, _: raw.execute("PRAGMA synchronous = OFF"))
    try:
        mlflow_database._initialize_tables(engine)
    finally:
        engine.dispose()


def _create_database(database_path: Path) -> None:
    with write_atomically(database_path) as temporary_path:
        _run_migrations(temporary_path)
        # MLflow pastes its default experiment's path into SQL, where a quote breaks it.
        SqlAlchemyStore(
            format_sqlite_uri(temporary_path), get_artifact_root().as_uri()
        ).engine.dispose()


def _migrate_database(database_path: Path) -> Path:
    """Migrate a copy, write it back in one transaction, and return the backup's path.

    The file is not renamed, since `mlflow ui` or a notebook may have it open.
    """
    backup_paths = (
        database_path.with_name(f"{database_path.name}.backup-{number}") for number in count(1)
    )
    backup_path = next(path for path in backup_paths if not path.exists())
    with (
        closing(sqlite3.connect(database_path, timeout=60)) as connection,
        tempfile.TemporaryDirectory(prefix="fewsight-", ignore_cleanup_errors=True) as directory,
    ):
        # The lock is held until the connection closes, so no concurrent write can be lost.
        connection.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
        migrated_path = Path(directory, database_path.name)
        _copy_database(connection, migrated_path)
        try:
            _run_migrations(migrated_path)
        except Exception as error:  # a migration script can raise any type
            raise FewsightError(
                f"Migrating {database_path} to MLflow {mlflow.__version__} failed, and the file is "
                f"unchanged: {error}\nInstall the earlier MLflow again, or move the file away so "
                "that `dvc repro` builds a new store."
            ) from None
        with write_atomically(backup_path) as temporary_path:
            _copy_database(connection, temporary_path)
        with closing(sqlite3.connect(migrated_path)) as migrated:
            migrated.backup(connection)
    return backup_path


def _copy_database(source: sqlite3.Connection, target_path: Path) -> None:
    with closing(sqlite3.connect(target_path)) as target:
        source.backup(target)
