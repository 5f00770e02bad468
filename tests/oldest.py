"""`python -m tests.oldest` prints a pin for the oldest version that each `Library` declares."""

from stopcard.integrations._web.frameworks import LIBRARIES
from stopcard.patching._catalog import every_patch

ON_PYPI = {"psycopg2": "psycopg2-binary"}

# The oldest that the extras allow, and what the old versions need beside them.
COMPANIONS = {
    "boto3": "1.26.0",
    "cryptography": "41.0.7",
    "fastapi": "0.109.0",
    "gunicorn": "23.0.0",
    "h11": "0.16.0",  # for httpcore2. httpcore works with it, although it asks for an older one
    "httpx": "0.28.0",
    "httpx2": "2.18.0",
    "requests": "2.32.3",
    "tenacity": "9.0.0",
    "werkzeug": "2.2.3",
}


def pins():
    libraries = {*LIBRARIES, *(patch.library for patch in every_patch())} - {None}
    declared = {(ON_PYPI.get(each.name, each.name), each.oldest) for each in libraries}
    return sorted(f"{name}=={version}" for name, version in declared | COMPANIONS.items())


if __name__ == "__main__":
    print(*pins(), sep="\n")
