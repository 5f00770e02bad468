"""A Celery app on the manual's recipe. Its broker is in STOPCARD_TEST_BROKER.

Each task notes what happens to it in a Redis list of its own name.
"""

import os
import time

from celery import Celery

from stopcard import DeadlineExceeded, commit, shield, sleep
from stopcard.patching import patch_blocking
from tests.integrations.recipes import recipe

patch_blocking()
manual = recipe("Celery", "workers.md")
manual.GRACE = 1.5  # until prefork's event loop has ended, which could leave a result half read
app = Celery(broker=os.environ["STOPCARD_TEST_BROKER"], backend=os.environ["STOPCARD_TEST_BROKER"])


class Noted(manual.BudgetedTask):
    def note(self, event):
        with shield(None):
            app.backend.client.rpush(self.name, event)

    def before_start(self, *_):
        if self.request.retries and self.name != "always_slow":
            self.budget = 3600

    def on_retry(self, error, *_):
        self.note(f"retried for {type(error).__name__}")

    def on_failure(self, error, *_):
        self.note(f"failed with {type(error).__name__}")

    def on_success(self, *_):
        self.note("succeeded")


def task(budget, **options):
    def register(function):
        def run(self):
            self.note("started")
            function(self)

        named = {"name": function.__name__, "default_retry_delay": 0, "max_retries": 1}
        return app.task(run, base=Noted, bind=True, budget=budget, **named, **options)

    return register


@task(0.2)
def too_slow(self):
    time.sleep(3600)


@task(0.2, autoretry_for=(DeadlineExceeded,))
def always_slow(self):
    sleep(3600)


@task(0.2, autoretry_for=(Exception,))
def slow_at_first(self):
    if not self.request.retries:
        time.sleep(3600)


@task(0.2)
def retries_itself(self):
    if not self.request.retries:
        try:
            time.sleep(3600)
        except Exception as error:
            raise self.retry(exc=TimeoutError()) from error


@task(3600, autoretry_for=(Exception,))
def endless(self):
    self.note("waiting")
    time.sleep(3600)


@task(3600, autoretry_for=(Exception,))
def committed(self):
    with commit(grace=60):
        self.note("waiting")
    time.sleep(3600)
