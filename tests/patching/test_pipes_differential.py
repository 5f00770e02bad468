"""Random programs on a child's pipes give the same with the patch, in a long limit, as without."""

import io
import random
import subprocess
from subprocess import PIPE

from stopcard import time_limit
from stopcard.patching import patch_blocking
from tests.patching.calls import LONG
from tests.patching.test_pipes import ECHO, read_into
from tests.systems import WINDOWS


def random_program(rng):
    """What an echoing child's pipes give for a random series of calls, right and wrong."""
    options = {"bufsize": rng.choice([-1, 0, 16])}
    if text := rng.random() < 0.6:
        options |= {"encoding": rng.choice(["utf-8", "utf-16-le"]), "errors": "replace"}
    seen = []

    def attempt(call, *args, **kwargs):
        try:
            seen.append(call(*args, **kwargs))
        except Exception as error:
            seen.append(type(error))

    def some_data():
        data = "".join(rng.choices(["a", "é", "\n", "\r", "\r\n", "€" * 60], k=rng.randrange(40)))
        return data if text else data.encode()

    with subprocess.Popen(ECHO, stdin=PIPE, stdout=PIPE, **options) as child:
        source, sink = child.stdout, child.stdin
        kinds = io.FileIO, io.BufferedReader, io.BufferedWriter, io.TextIOWrapper
        seen += [isinstance(pipe, kind) for pipe in (source, sink) for kind in kinds]
        if text and rng.random() < 0.5:
            source.reconfigure(newline=rng.choice(["", "\n", "\r", "\r\n"]))
        writes = [
            lambda: sink.write(some_data()),
            lambda: sink.writelines([some_data(), some_data()]),
            lambda: sink.write(1),
            sink.flush,
            sink.read,
            lambda: source.write(some_data()),
        ]
        for _ in range(rng.randrange(8)):
            attempt(rng.choice(writes))
        if rng.random() < 0.2:
            attempt(child.communicate, some_data(), rng.choice([None, LONG]))
        sink.close()
        child.wait()  # so that no read depends on how far the child has come
        for _ in range(12):
            name = rng.choice(["read", "readline", "readlines", "read1", "peek", "__next__"] * 3)
            size = rng.choice([(), (0,), (1,), (7,), (7,), (200,), (-1,), (None,), ("1",)])
            attempt(lambda: getattr(source, name)(*size))  # noqa: B023
            if rng.random() < 0.2:
                attempt(rng.choice([lambda: read_into(source)] * 9 + [source.close]))
    attempt(sink.write, some_data())
    return seen, child.returncode


def test_random_programs_give_what_they_give_without_the_patch():
    seeds = range(6 if WINDOWS else 150)  # where each takes a new Python
    plain = [random_program(random.Random(seed)) for seed in seeds]
    with patch_blocking(), time_limit(LONG):
        for seed in seeds:
            assert random_program(random.Random(seed)) == plain[seed], seed
