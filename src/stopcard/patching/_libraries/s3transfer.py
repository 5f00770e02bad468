"""boto3's transfers, such as `download_file`, which do their work in threads of their own.

Like Ctrl-C, a stop cancels the transfers that its caller waits for, and no others. Each transfer's
threads work under a token of its own, so that their calls end too.
"""

from contextlib import nullcontext, suppress
from typing import Any
from weakref import WeakKeyDictionary

from stopcard import NEVER, CancellationSource, Cancelled, current_token, scope, shield

from .._cleanup import CLEANUP_SECONDS
from .._install import Function, Library, Patch
from .._stoppable import stoppable_throughout

_sources: WeakKeyDictionary[Any, CancellationSource] = WeakKeyDictionary()


def _source_of(transfer: Any) -> CancellationSource:
    return _sources.setdefault(transfer, CancellationSource())


def _cancel(*transfers: Any) -> None:
    for transfer in transfers:
        transfer.cancel("the caller was stopped")
        _source_of(transfer).cancel()


def _result(original: Function) -> Function:
    def result(transfer: Any) -> Any:
        try:
            return original(transfer)
        except Cancelled:
            _cancel(transfer)
            raise

    return result


def _shutdown(original: Function) -> Function:
    def shutdown(manager: Any, cancel: bool, *args: Any) -> Any:
        if (calls := stoppable_throughout()) is None:
            return original(manager, cancel, *args)
        transfers = manager._coordinator_controller.tracked_transfer_coordinators
        token = current_token() if cancel else calls.token  # the second allows for cleanup
        with token.register(lambda: _cancel(*transfers)):
            original(manager, cancel, *args)
        if transfers and not cancel:
            calls.check()  # the manager has swallowed the errors of those that were cancelled

    return shutdown


def _execute_main(original: Function) -> Function:
    def execute_main(task: Any, kwargs: Any) -> Any:
        transfer = task._transfer_coordinator
        in_own_thread = current_token() is NEVER  # not so with `use_threads=False`
        try:
            with scope(_source_of(transfer).token) if in_own_thread else nullcontext():
                return original(task, kwargs)
        except Cancelled as stop:
            transfer.set_exception(stop)  # or the last task would take half a file for the whole
            if hasattr(task, "_submit"):  # the first task, which has not submitted the last
                transfer.announce_done()

    return execute_main


def _submit(original: Function) -> Function:
    def submit(transfer: Any, executor: Any, task: Any, tag: Any = None) -> Any:
        if tag is not None and transfer.exception:  # or a stream is read to its end, part by part
            raise transfer.exception
        return original(transfer, executor, task, tag)

    return submit


def _clean_up(original: Function) -> Function:
    def clean_up(transfer: Any) -> None:  # it may have to ask a silent server to drop the parts
        stopped = _source_of(transfer).token.requested
        with suppress(TimeoutError), shield(CLEANUP_SECONDS) if stopped else nullcontext():
            original(transfer)

    return clean_up


PATCHES = Library(
    "s3transfer",
    oldest="0.6.0",
    otherwise="the threads of boto3's transfers will run on after a stop",
    needs=[
        "s3transfer.manager:TransferManager._coordinator_controller",
        "s3transfer.tasks:Task._transfer_coordinator",
        "s3transfer.tasks:SubmissionTask._submit",
    ],
).patches(
    Patch("s3transfer.futures:TransferCoordinator.result", _result),
    Patch("s3transfer.futures:TransferCoordinator.submit", _submit),
    Patch("s3transfer.futures:TransferCoordinator._run_failure_cleanups", _clean_up),
    Patch("s3transfer.manager:TransferManager._shutdown", _shutdown),
    Patch("s3transfer.tasks:Task._execute_main", _execute_main),
)
