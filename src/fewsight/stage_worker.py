"""One worker process for all the stages of a DVC run, so that each library is imported once.

DVC starts a process per stage, and importing PyTorch, MLflow or Great Expectations takes longer
than most stages do. On Linux, that process is only a client: it passes its arguments and standard
streams to a worker, which the first stage forks. The worker stays in DVC's process group, and
exits when DVC does. Wherever no worker is available, the client runs the stage itself.

With a second CPU, the slow imports run side by side: `validate` has a worker of its own, which
imports Great Expectations from the start of `catalog`, and the main worker imports the training
libraries as soon as `split` is finished.
"""

import gc
import hashlib
import json
import logging
import math
import os
import signal
import socket
import struct
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from fewsight.cpu_limits import count_usable_cpus

logger = logging.getLogger(__name__)

Command = Callable[[list[str]], int]  # arguments to exit status

IDLE_TIMEOUT_SECONDS = 30  # releases the memory during a user's own long stage
VALIDATION_MODULES = ("fewsight.project.stages.validate",)
TRAINING_MODULES = ("fewsight.fitting", "fewsight.tracking.runs")
_POLL_INTERVAL_SECONDS = 0.05
_STANDARD_STREAMS = (0, 1, 2)
_MAX_REQUEST_BYTES = 2**18
_SHELL_VARIABLES = {"_", "OLDPWD", "PWD", "SHLVL"}
_ACCEPTED = b"a"
_INTERRUPT = b"i"


def run_in_worker(command: Command, argv: Sequence[str]) -> int:
    """Run `command(argv)` in the current DVC run's worker, and return its exit status."""
    stage_name = _get_overlapped_stage(argv)
    if stage_name == "catalog":
        _prepare_worker(command, is_validator=True)
    if not (address := _prepare_worker(command, is_validator=stage_name == "validate")):
        return command(list(argv))
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        interrupt_handler = signal.getsignal(signal.SIGINT)
        if interrupt_handler != signal.SIG_IGN:
            signal.signal(signal.SIGINT, lambda *_: _forward_interrupt(connection))
        if not _submit_request(connection, address, argv):
            signal.signal(signal.SIGINT, interrupt_handler)
            return command(list(argv))
        status = b""
        with suppress(ConnectionResetError):
            status = connection.recv(16)
            connection.recv(1)  # returns once the worker is idle, or has exited
    if not status:
        logger.error(
            "The process of stage %s was killed, possibly for lack of memory. "
            "Run `dvc repro` again to resume.",
            os.environ["DVC_STAGE"],
        )
        return 1
    return int(status)


def start_worker(command: Command, dvc_pid: int, is_validator: bool = False) -> None:
    """Fork a worker for the stages that process `dvc_pid` runs in the current environment.

    Args:
        command: The function that runs a stage.
        dvc_pid: The process with which the worker exits.
        is_validator: Whether this is the worker of `validate`, and not the main one.

    Raises:
        OSError: If that worker already exists, or cannot be started.
    """
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(_build_address(dvc_pid, is_validator))
        listener.listen()
        if os.fork() == 0:
            # From a killed client. In the caller, this process would run the first stage again.
            with suppress(OSError):
                _serve_requests(listener, command, dvc_pid, is_validator)
            raise SystemExit


def _get_overlapped_stage(argv: Sequence[str]) -> str | None:
    """Return NAME from `stage NAME ...`, or None if no second CPU is free for imports."""
    return argv[1] if len(argv) > 1 and count_usable_cpus() > 1 else None


def _preload_modules(module_names: Sequence[str]) -> None:
    gc.disable()
    with suppress(Exception):  # the stage that needs the module reports the error
        for module_name in module_names:
            import_module(module_name)
    gc.freeze()
    gc.enable()


def _prepare_worker(command: Command, is_validator: bool) -> str | None:
    """Start the worker unless it exists, and return its address, or None outside a DVC run."""
    if sys.platform != "linux" or "DVC_STAGE" not in os.environ:
        return None
    try:
        dvc_pid = _find_dvc_pid()
        with suppress(OSError):
            start_worker(command, dvc_pid, is_validator)
        return _build_address(dvc_pid, is_validator)
    except OSError:  # /proc is missing, or an ancestor belongs to another user
        return None


def _submit_request(connection: socket.socket, address: str, argv: Sequence[str]) -> bool:
    """Return whether the worker at `address` accepted the request."""
    variables = {name: value for name, value in os.environ.items() if name.startswith("DVC_")}
    request = json.dumps([list(argv), str(Path.cwd()), variables]).encode()
    try:
        connection.connect(address)
        if not _is_same_user(connection):
            return False
        socket.send_fds(connection, [request], _STANDARD_STREAMS)
        return connection.recv(1) == _ACCEPTED
    except OSError:
        return False


def _forward_interrupt(connection: socket.socket) -> None:
    try:
        connection.send(_INTERRUPT)
    except OSError:  # no stage is running
        raise SystemExit(128 + signal.SIGINT) from None


def _find_dvc_pid() -> int:
    """Return the nearest ancestor that does not have this stage's DVC_STAGE, as a shell does."""
    entry = os.fsencode(f"DVC_STAGE={os.environ['DVC_STAGE']}")
    pid = os.getppid()
    while entry in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
        pid = int(_read_process_status(pid)[1])
    return pid


def _read_process_status(pid: int) -> list[bytes]:
    """Return the fields of /proc/`pid`/stat that follow the name: state, parent pid and so on."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def _is_running(pid: int) -> bool:
    try:
        return _read_process_status(pid)[0] != b"Z"
    except OSError:
        return False


def _build_address(dvc_pid: int, is_validator: bool) -> str:
    """Return an abstract socket address, which leaves no file behind.

    A command with other settings, such as `CUDA_VISIBLE_DEVICES=1 fewsight stage search`, gets
    another address, since libraries read their environment variables once.
    """
    variables = sorted(
        item
        for item in os.environ.items()
        if item[0] not in _SHELL_VARIABLES and not item[0].startswith("DVC_")
    )
    pid_namespace = Path("/proc/self/ns/pid").readlink()  # containers can share a network
    scheduling = sorted(os.sched_getaffinity(0)), os.getpriority(os.PRIO_PROCESS, 0)
    settings = repr([pid_namespace, sys.prefix, scheduling, variables, is_validator])
    return f"\0fewsight-{dvc_pid}-{hashlib.sha256(settings.encode()).hexdigest()}"


def _is_same_user(connection: socket.socket) -> bool:
    """Check the peer's user id, since an abstract socket has no file permissions."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    _, user_id, _ = struct.unpack("iII", credentials)
    return user_id == os.geteuid()


def _serve_requests(
    listener: socket.socket, command: Command, dvc_pid: int, is_validator: bool
) -> None:
    # Ctrl+C reaches the whole process group. It interrupts the stage once, through the client.
    signal.signal(signal.SIGINT, lambda *_: None)
    _redirect_streams_to_null()
    idle_timeout: float = IDLE_TIMEOUT_SECONDS
    if is_validator:
        idle_timeout = math.inf  # it holds no model, and the next study needs it again
        _preload_modules(VALIDATION_MODULES)
    while connection := _accept_client(listener, dvc_pid, idle_timeout):
        with connection:
            argv, status = _run_request(connection, command)
            if status or _holds_external_resources():
                connection.detach()  # it closes at exit, so the client waits for their release
                gc.freeze()
                return
        gc.collect()
        gc.freeze()  # later collections, including the one at exit, skip the libraries' objects
        if _get_overlapped_stage(argv) == "split":
            _preload_modules(TRAINING_MODULES)


def _accept_client(listener: socket.socket, dvc_pid: int, timeout: float) -> socket.socket | None:
    """Return the next connection, or None after DVC's exit or `timeout` seconds."""
    listener.settimeout(_POLL_INTERVAL_SECONDS)
    deadline = time.monotonic() + timeout
    while _is_running(dvc_pid) and time.monotonic() < deadline:
        with suppress(TimeoutError):
            connection, _ = listener.accept()
            if _is_same_user(connection):
                return connection
            connection.close()
    return None


def _run_request(connection: socket.socket, command: Command) -> tuple[list[str], int]:
    """Run one stage with the client's streams and directory, and return its argv and status."""
    request, descriptors, _, _ = socket.recv_fds(
        connection, _MAX_REQUEST_BYTES, len(_STANDARD_STREAMS)
    )
    argv, working_directory, variables = json.loads(request)
    for descriptor, stream in zip(descriptors, _STANDARD_STREAMS, strict=True):
        os.dup2(descriptor, stream)
        os.close(descriptor)
    os.chdir(working_directory)
    for name in [name for name in os.environ if name.startswith("DVC_")]:
        del os.environ[name]  # such as DVC_EXP_NAME, from an earlier run of one Python process
    os.environ.update(variables)
    signal.signal(signal.SIGUSR1, signal.default_int_handler)
    connection.send(_ACCEPTED)
    is_finished = threading.Event()
    watcher = threading.Thread(target=_watch_client, args=(connection, is_finished), daemon=True)
    watcher.start()
    try:
        status = command(argv)
    except SystemExit as error:  # from argparse
        status = int(error.code or 0)
    except Exception:
        traceback.print_exc()
        status = 1
    is_finished.set()
    connection.shutdown(socket.SHUT_RD)
    watcher.join()
    _redirect_streams_to_null()
    connection.send(str(status).encode())
    return argv, status


def _watch_client(connection: socket.socket, is_finished: threading.Event) -> None:
    """Interrupt the stage when its client is interrupted, and kill it when its client is killed."""
    with suppress(OSError):
        while connection.recv(1) and not is_finished.is_set():
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)
    if not is_finished.is_set():
        os.kill(os.getpid(), signal.SIGKILL)


def _redirect_streams_to_null() -> None:
    """Release the client's streams, so that a reader of DVC's output never waits for the worker."""
    for text_stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            text_stream.flush()
    null_descriptor = os.open(os.devnull, os.O_RDWR)
    for stream in _STANDARD_STREAMS:
        os.dup2(null_descriptor, stream)
    os.close(null_descriptor)


def _holds_external_resources() -> bool:
    """Return whether this process may hold GPU memory or a Ray session after its stage."""
    return "ray" in sys.modules or "libcuda.so" in Path("/proc/self/maps").read_text("latin-1")
