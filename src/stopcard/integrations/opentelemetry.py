"""A span for each boundary and stage, and a histogram of the boundaries."""

from __future__ import annotations

import sys
from collections.abc import Callable

from opentelemetry import context, metrics, trace
from opentelemetry.trace import Span, StatusCode

from stopcard import CancellationToken, Registration, StopKind, __version__, current_token

from .._tokens.errors import errors_in
from .._workflows.boundary import Boundary, final_report, name_of, outcome_on_record
from .._workflows.listeners import add_to, tracers
from .._workflows.records import Entry
from .._workflows.where import users_frame

__all__ = ["instrument"]

_BUCKETS = [0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30]
_EXPIRY = "stopcard.DeadlineExceeded"


def instrument(
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
) -> Registration:
    """Trace every budget, command, stage and commit that begins from now, until unregistered.

    Each is a span under its own name, inside the current one, with an error status if its time
    runs out or it fails. The histogram `stopcard.duration` has the boundaries by their kind. A
    provider of None is the global one. Raises `TypeError` for one of the wrong kind.
    """
    _require(tracer_provider, "tracer_provider", trace.TracerProvider)
    _require(meter_provider, "meter_provider", metrics.MeterProvider)
    tracer = trace.get_tracer("stopcard", __version__, tracer_provider)
    duration = metrics.get_meter("stopcard", __version__, meter_provider).create_histogram(
        "stopcard.duration",
        unit="s",
        description="Duration of budgets, commands and requests.",
        explicit_bucket_boundaries_advisory=_BUCKETS,
    )
    return add_to(tracers, lambda subject: _begin(tracer, duration, subject))


def _require(provider: object, name: str, kind: type) -> None:
    if provider is not None and not isinstance(provider, kind):
        raise TypeError(f"{name} must be a {kind.__name__} or None, not {provider!r}")


def _begin(
    tracer: trace.Tracer, duration: metrics.Histogram, subject: Boundary | Entry
) -> Callable[[], None]:
    token = current_token()
    given = token.remaining
    span = tracer.start_span(
        _span_name(subject), attributes=None if given is None else {"stopcard.given": given}
    )
    attached = context.attach(trace.set_span_in_context(span))

    def end() -> None:
        try:
            if isinstance(subject, Boundary):
                _end_boundary(span, subject, token, duration)
            else:
                _end_stage(span, subject, token)
        finally:
            context.detach(attached)
            span.end()

    return end


def _span_name(subject: Boundary | Entry) -> str:
    return name_of(subject) or "stopcard"


def _end_stage(span: Span, stage: Entry, token: CancellationToken) -> None:
    outcome = outcome_on_record(stage)
    span.set_attribute("stopcard.outcome", outcome)
    _set_status(span, token, failed=outcome == "failed", cut=outcome in ("timed-out", "stopped"))


def _end_boundary(
    span: Span, boundary: Boundary, token: CancellationToken, duration: metrics.Histogram
) -> None:
    span.update_name(_span_name(boundary))  # a request's route is known only by now
    report = final_report(boundary)
    attributes = {"stopcard.kind": report.kind.value}
    span.set_attributes(attributes)
    if not report.ok:
        failed = report.kind is StopKind.FAILED
        if error_type := _set_status(span, token, failed=failed, cut=not failed):
            attributes["error.type"] = error_type
        span.set_attributes({"stopcard.reason": str(report.reason)})
        span.set_attributes({"stopcard.overrun": report.overrun})
        if frame := users_frame(report.where):
            span.set_attribute("stopcard.where", f"{frame.filename}:{frame.lineno} in {frame.name}")
    duration.record(report.elapsed, attributes)


def _set_status(span: Span, token: CancellationToken, *, failed: bool, cut: bool) -> str | None:
    """Return the error's type, if there is one. A stop that somebody has asked for is no error."""
    error = sys.exception()  # this runs while it is leaving the block
    if failed and error is not None and errors_in(error) is not None:
        error_type, description = _full_name(type(error)), str(error)
    elif cut and token.timed_out:
        error_type, description = _EXPIRY, "ran out of time"
    else:
        return None
    span.set_attribute("error.type", error_type)
    span.set_status(StatusCode.ERROR, description)
    return error_type


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
